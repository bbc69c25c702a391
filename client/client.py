"""`Client`: a pipeline's calls, over gRPC."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from numpy.typing import ArrayLike

from stageline.client.connection import Connection, Unreachable
from stageline.client.stream import RemoteStream
from stageline.client.tags import Tags
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.arrays import Inputs, as_arrays
from stageline.proto.calls import Calls
from stageline.proto.credentials import File
from stageline.proto.errors import (
    InputError,
    NoSession,
    NothingPending,
    PipelineFull,
    PipelineStopped,
    StageError,
    StagelineError,
)
from stageline.proto.messages import add_tensors, read_description, read_result
from stageline.proto.result import Result
from stageline.proto.stream import Answer, Stream, result_of
from stageline.proto.waiting import RUN_TIMEOUT, check_timeout

# The server keeps a call's timeout, since only it knows whether a request was accepted or a result
# taken. gRPC's deadline comes this much later, for a server that does not answer at all.
_GRACE = 5.0
_FOREVER = 1e9  # seconds; neither gRPC nor a lock can wait for infinity
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_STOPPED = "the pipeline has been stopped"


class Client(Calls):
    """A connection to `stageline serve`, at `host:port` or `unix:PATH`. Safe from many threads.

    `ca` turns TLS on: it is the PEM file of the authority that signed the server's certificate.
    `cert` and `key` are the client's own PEM files, for a server that asks for them.
    """

    def __init__(
        self,
        address: str,
        token: str | None = None,
        ca: File | None = None,
        cert: File | None = None,
        key: File | None = None,
    ) -> None:
        self._connection = Connection(address, token, ca, cert, key)
        self._session = ""
        self._lock = threading.Lock()
        self._fetching = threading.Lock()  # keeps the results in order while `stop` takes them
        self._accepted = self._received = 0  # runs in this session, and their answers
        self._tags = Tags()
        self._kept: deque[Answer] | None = None  # what was unread when `stop` ended the server

    def set_input(self, name: str, array: ArrayLike) -> None:
        request = pb.SetInputRequest()
        add_tensors(request.inputs, as_arrays({name: array}).items())
        self._in_session("SetInput", request)

    def run(self, *, timeout: float | None = RUN_TIMEOUT) -> int:
        request = pb.RunRequest(timeout_seconds=_finite(timeout), tag=self._tags.new())
        try:
            response: pb.RunResponse = self._in_session("Run", request, timeout)
        except BaseException as error:
            if not isinstance(error, PipelineFull | InputError):
                self._tags.lose(request.tag)
            raise
        with self._lock:
            self._accepted += 1
        return response.id

    def get_output(self, *, timeout: float | None = None) -> Result:
        started = time.monotonic()
        if not self._fetching.acquire(timeout=_finite(timeout)):
            raise TimeoutError("no result came in time; a later get_output() will return it")
        try:
            if self._kept is None:
                left = timeout and max(0, started + timeout - time.monotonic())
                return self._fetch(left)
            if not self._kept:
                raise NothingPending if timeout is None else PipelineStopped(_STOPPED)
            return result_of(self._kept.popleft())
        finally:
            self._fetching.release()

    def infer(self, inputs: Inputs, *, timeout: float | None = None) -> Result:
        request, pause = pb.InferRequest(timeout_seconds=timeout), _FIRST_PAUSE
        add_tensors(request.inputs, as_arrays(inputs).items())
        end = time.monotonic() + _finite(timeout)
        while True:
            try:
                with self._connection.stub() as stub:
                    return read_result(stub.Infer(request, timeout=_deadline(timeout)))
            except PipelineFull:  # if there is time left, the server had no room for us to wait in
                if (left := end - time.monotonic() - pause) <= 0:
                    raise
                time.sleep(pause)
                request.timeout_seconds, pause = left, min(2 * pause, _LONGEST_PAUSE)

    def stop(self, *, timeout: float | None = None) -> None:
        request = pb.StopRequest(session=self._session, timeout_seconds=check_timeout(timeout))
        if self._kept is not None:
            return
        with self._connection.stub() as stub:
            stub.Stop(request)
        with self._fetching:
            if self._kept is None:
                self._kept = self._fetch_all()

    def describe(self) -> dict[str, Any]:
        with self._connection.stub() as stub:
            return read_description(stub.Describe(pb.DescribeRequest()))

    def metrics(self) -> str:
        with self._connection.stub() as stub:
            description: pb.Description = stub.Describe(pb.DescribeRequest(metrics=True))
        return description.metrics

    def close(self) -> None:
        """Disconnect. The server goes on."""
        if self._session:
            with suppress(StagelineError, TimeoutError), self._connection.stub() as stub:
                stub.SetInput(pb.SetInputRequest(session=self._session, clear=True), timeout=1)
        self._connection.close("the client has been closed")

    def _stream(self, source: Iterable[Inputs], max_in_flight: int | None) -> Stream[Inputs, Any]:
        return RemoteStream(self._connection, source, max_in_flight)

    def _fetch(self, timeout: float | None) -> Result:
        request = pb.GetOutputRequest(
            timeout_seconds=timeout, received=self._received, lost_runs=self._tags.lost()
        )
        try:
            result = self._in_session("GetOutput", request, timeout)
        except (StageError, PipelineStopped) as error:
            self._received += bool(error.id)
            raise
        self._received += 1
        return read_result(result)

    def _fetch_all(self) -> deque[Answer]:
        answers: deque[Answer] = deque()
        while self._session:
            try:
                answers.append(self._fetch(None))
            except (NothingPending, NoSession):
                break
            except Unreachable as error:
                # The server exits once it owes nothing. If it went sooner, each loss is reported.
                answers += [error] * (self._accepted - self._received)
                break
            except (StageError, PipelineStopped) as error:
                answers.append(error)
        return answers

    def _in_session(
        self,
        method: str,
        request: pb.SetInputRequest | pb.RunRequest | pb.GetOutputRequest,
        timeout: float | None = None,
    ) -> Any:
        deadline = _deadline(timeout)
        try:
            with self._connection.stub() as stub:
                with self._lock:
                    if not self._session:
                        opened = stub.SetInput(pb.SetInputRequest(), timeout=deadline)
                        self._session = opened.session
                    request.session = self._session
                return getattr(stub, method)(request, timeout=deadline)
        except NoSession:
            if self._session == request.session:
                self._session, self._accepted, self._received = "", 0, 0
            raise


def _finite(timeout: float | None) -> float:
    check_timeout(timeout)
    return _FOREVER if timeout is None else min(timeout, _FOREVER)


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else _finite(timeout) + _GRACE
