"""Each of a client's calls, as the RPCs that it takes. `Client` and `AsyncClient` carry them out.

A call is a generator. It yields an `Rpc` and is sent the response or thrown the error, or it yields
a number of seconds to pause for.
"""

import threading
import time
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from stageline.client.connection import Unreachable
from stageline.client.tags import Tags
from stageline.common.arrays import Inputs, as_arrays
from stageline.common.errors import (
    InputError,
    NoSession,
    NothingPending,
    PipelineFull,
    PipelineStopped,
    StageError,
    StagelineError,
)
from stageline.common.result import Result
from stageline.common.stream import Answer, result_of
from stageline.common.waiting import check_timeout
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import add_tensors, read_description, read_result

# The server keeps a call's timeout, since only it knows whether a request was accepted or a result
# taken. gRPC's deadline comes this much later, for a server that does not answer at all.
_GRACE = 5.0
_FOREVER = 1e9  # seconds; neither gRPC nor a lock can wait for infinity
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0

NO_RESULT = "no result came in time; a later get_output() will return it"


class Rpc(NamedTuple):
    method: str
    request: Any
    deadline: float | None = None


Value = TypeVar("Value")
Call = Generator[Rpc | float, Any, Value]
InSession = pb.SetInputRequest | pb.RunRequest | pb.GetOutputRequest


class Steps:
    """`get_output` and `keep_unread` have to take turns. The rest may run side by side."""

    def __init__(self) -> None:
        self._session = ""
        self._accepted = self._received = 0  # runs in this session, and their answers
        self._tags = Tags()
        self._kept: deque[Answer] | None = None  # what was unread when `stop` ended the server
        self._lock = threading.Lock()

    def set_input(self, name: str, array: ArrayLike) -> Call[None]:
        request = pb.SetInputRequest()
        add_tensors(request.inputs, as_arrays({name: array}).items())
        yield from self._in_session("SetInput", request)

    def run(self, timeout: float | None) -> Call[int]:
        request = pb.RunRequest(timeout_seconds=finite(timeout), tag=self._tags.new())
        try:
            response: pb.RunResponse = yield from self._in_session("Run", request, timeout)
        except BaseException as error:
            if not isinstance(error, PipelineFull | InputError):
                self._tags.lose(request.tag)
            raise
        with self._lock:
            self._accepted += 1
        return response.id

    def get_output(self, timeout: float | None, since: float) -> Call[Result]:
        """The timeout has been running `since` the call began to wait for its turn."""
        if self._kept is None:
            return (yield from self._fetch(timeout and max(0, since + timeout - time.monotonic())))
        if self._kept:
            return result_of(self._kept.popleft())
        raise (
            NothingPending if timeout is None else PipelineStopped("the pipeline has been stopped")
        )

    def infer(self, inputs: Inputs, timeout: float | None) -> Call[Result]:
        request, pause = pb.InferRequest(timeout_seconds=timeout), _FIRST_PAUSE
        add_tensors(request.inputs, as_arrays(inputs).items())
        end = time.monotonic() + finite(timeout)
        while True:
            try:
                return read_result((yield Rpc("Infer", request, _deadline(timeout))))
            except PipelineFull:  # if there is time left, the server had no room for us to wait in
                if (left := end - time.monotonic() - pause) <= 0:
                    raise
            yield pause
            request.timeout_seconds, pause = left, min(2 * pause, _LONGEST_PAUSE)

    def stop(self, timeout: float | None) -> Call[None]:
        request = pb.StopRequest(session=self._session, timeout_seconds=check_timeout(timeout))
        if self._kept is None:
            yield Rpc("Stop", request)

    def keep_unread(self) -> Call[None]:
        """After `stop`: the server exits once it owes nothing."""
        if self._kept is not None:
            return
        kept = self._kept = deque[Answer]()
        while self._session:
            try:
                kept.append((yield from self._fetch(None)))
            except (NothingPending, NoSession):
                break
            except Unreachable as error:  # it went sooner, and each loss is reported
                kept += [error] * (self._accepted - self._received)
                break
            except (StageError, InputError, PipelineStopped) as error:
                kept.append(error)

    def describe(self) -> Call[dict[str, Any]]:
        return read_description((yield Rpc("Describe", pb.DescribeRequest())))

    def metrics(self) -> Call[str]:
        description: pb.Description = yield Rpc("Describe", pb.DescribeRequest(metrics=True))
        return description.metrics

    def leave(self) -> Call[None]:
        if self._session:
            with suppress(StagelineError, TimeoutError):
                request = pb.SetInputRequest(session=self._session, close=True)
                yield Rpc("SetInput", request, 1)

    def _fetch(self, timeout: float | None) -> Call[Result]:
        request = pb.GetOutputRequest(
            timeout_seconds=timeout, received=self._received, lost_runs=self._tags.lost()
        )
        try:
            result = yield from self._in_session("GetOutput", request, timeout)
        except (StageError, InputError, PipelineStopped) as error:
            self._received += bool(error.id)
            raise
        self._received += 1
        return read_result(result)

    def _in_session(
        self, method: str, request: InSession, timeout: float | None = None
    ) -> Call[Any]:
        deadline = _deadline(timeout)
        if not self._session:
            opened = yield Rpc("SetInput", pb.SetInputRequest(), deadline)
            with self._lock:
                self._session = self._session or opened.session  # another call may have been first
        request.session = self._session
        try:
            return (yield Rpc(method, request, deadline))
        except NoSession:
            if self._session == request.session:
                self._session, self._accepted, self._received = "", 0, 0
            raise


def finite(timeout: float | None) -> float:
    check_timeout(timeout)
    return _FOREVER if timeout is None else min(timeout, _FOREVER)


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else finite(timeout) + _GRACE
