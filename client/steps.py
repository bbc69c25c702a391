"""Each of a client's calls, as the RPCs that it takes. `Client` and `AsyncClient` carry them out.

A call is a generator. It yields an `Rpc` or an `Infer`, and is sent the response or thrown the
error. Or it yields a `Pause`. Ctrl-C may end it at any line, and a signal handler may make another
call there.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from stageline.client.connection import Rpc, Unreachable, check_size
from stageline.client.sequence import ClientSequence
from stageline.client.session import ClientSession
from stageline.common.arrays import Array, Inputs, as_arrays
from stageline.common.errors import (
    InputError,
    NoSession,
    NothingPending,
    PipelineFull,
    PipelineStopped,
    StagelineError,
)
from stageline.common.result import Result
from stageline.common.sequence import BUSY
from stageline.common.stream import Answer, result_of
from stageline.common.waiting import Bell, check_timeout
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_description, read_result
from stageline.proto.writer import MessageWriter

# The server keeps a call's timeout, since only it knows whether a request was accepted or a result
# taken. gRPC's deadline comes this much later, for a server that does not answer at all.
_GRACE = 5.0
_FOREVER = 1e9  # seconds; gRPC cannot wait for infinity
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_STOPPED = "the pipeline has been stopped"
_NO_RESULT = "no result came in time; a later get_output() will return it"


class Pause(NamedTuple):
    """A wait of some seconds, which ends early once `ready` is true, at a ring of the bell."""

    seconds: float
    ready: Callable[[], bool] = lambda: False
    bell: Bell = Bell()


class Infer(NamedTuple):
    """One request for a `Result`, with gRPC's deadline. Each client has its way to send it."""

    message: bytes
    apart: list[Array]  # the data that is to follow it in pieces
    deadline: float | None


Value = TypeVar("Value")
Call = Generator[Rpc | Infer | Pause, Any, Value]


class Steps:
    """A client's calls and their state. `caller` tells which thread or task is calling."""

    def __init__(self, caller: Callable[[], Hashable], in_pieces: bool) -> None:
        self._caller, self._in_pieces = caller, in_pieces
        self._session: ClientSession | None = None
        self._stopped = False
        self._kept: deque[Answer] = deque()  # what was unread when `stop` ended the server
        self._fetchers: dict[Hashable, None] = {}  # those that take turns to fetch, in order
        self._turn_ended = Bell()

    @property
    def session_key(self) -> str:
        return session.key if (session := self._session) else ""

    def set_input(self, name: str, array: ArrayLike) -> Call[None]:
        inputs = as_arrays({name: array}).items()
        session = yield from self._open(None)
        request = MessageWriter.of(pb.SetInputRequest(session=session.key), "inputs", inputs)
        yield from self._ask(session, Rpc("SetInput", request.join()))

    def run(self, timeout: float | None) -> Call[int]:
        session = yield from self._open(timeout)
        tag = session.new_tag()
        request = pb.RunRequest(session=session.key, timeout_seconds=_finite(timeout), tag=tag)
        try:
            id: int = (yield from self._ask(session, Rpc("Run", request, deadline_for(timeout)))).id
        except BaseException as error:
            if not isinstance(error, PipelineFull | InputError):
                session.lose(tag)
            raise
        session.accepted += 1
        return id

    def get_output(self, timeout: float | None) -> Call[Result]:
        end = time.monotonic() + _finite(timeout)
        return self._in_turn(self._fetchers, self._next_result(timeout, end), timeout, _NO_RESULT)

    def infer(self, inputs: Inputs, timeout: float | None) -> Call[Result]:
        return self._infer(pb.InferRequest(timeout_seconds=check_timeout(timeout)), inputs)

    def infer_in(
        self, sequence: ClientSequence, inputs: Inputs, timeout: float | None
    ) -> Call[Result]:
        call = self._infer_in(sequence, inputs, timeout, time.monotonic() + _finite(timeout))
        return self._in_turn(sequence.callers, call, timeout, BUSY)

    def stop(self, timeout: float | None) -> Call[None]:
        request = pb.StopRequest(session=self.session_key, timeout_seconds=check_timeout(timeout))
        if not self._stopped:
            yield Rpc("Stop", request)
            self._stopped = True
        yield from self._in_turn(self._fetchers, self._keep_unread(), None, _NO_RESULT)

    def describe(self) -> Call[dict[str, Any]]:
        return read_description((yield Rpc("Describe", pb.DescribeRequest())))

    def metrics(self) -> Call[str]:
        description: pb.Description = yield Rpc("Describe", pb.DescribeRequest(metrics=True))
        return description.metrics

    def _infer(self, head: pb.InferRequest, inputs: Inputs) -> Call[Result]:
        timeout = head.timeout_seconds if head.HasField("timeout_seconds") else None
        end = time.monotonic() + _finite(timeout)
        writer = MessageWriter.of(head, "inputs", as_arrays(inputs).items(), self._in_pieces)
        message = data = check_size(writer.join())
        backoff = pauses()
        while True:
            try:
                result: Result = yield Infer(message, writer.apart, deadline_for(timeout))
                return result
            except PipelineFull:  # if there is time left, the server had no room for us to wait in
                if (left := end - time.monotonic() - (pause := next(backoff))) <= 0:
                    raise
            yield Pause(pause)
            # Of a field that a message has twice, the later value counts.
            message = data + pb.InferRequest(timeout_seconds=left).SerializeToString()

    def _infer_in(
        self, sequence: ClientSequence, inputs: Inputs, timeout: float | None, end: float
    ) -> Call[Result]:
        while True:
            left = timeout and max(0, end - time.monotonic())
            last = sequence.last
            head = pb.InferRequest(timeout_seconds=left, sequence=sequence.id, follows=last)
            result = yield from self._infer(head, inputs)
            # It runs again if a signal handler's call took its place. None is handled in this line.
            sequence.last = result.id if (stands := sequence.last == last) else sequence.last
            if stands:
                return result

    def _in_turn(
        self, line: dict[Hashable, None], call: Call[Value], timeout: float | None, late: str
    ) -> Call[Value]:
        """Calls side by side would take each other's replies for lost ones.

        They wait in `line`, since Ctrl-C could leave a lock locked.
        """
        caller = self._caller()

        def may_go() -> bool:
            # A signal handler shares the place of the call that it interrupts, and gives it up.
            return caller not in list(line)[1:]

        def leave() -> None:
            line.pop(caller, None)
            self._turn_ended.ring()

        try:
            try:
                line[caller] = None
                if not (may_go() or (yield Pause(_finite(timeout), may_go, self._turn_ended))):
                    raise TimeoutError(late)
                return (yield from call)
            finally:
                leave()
        finally:
            leave()  # again, since Ctrl-C can cut the first time short

    def _next_result(self, timeout: float | None, end: float) -> Call[Result]:
        while not self._kept:
            if self._stopped and not self._session:
                raise NothingPending if timeout is None else PipelineStopped(_STOPPED)
            session = yield from self._open(timeout)
            answer = yield from self._fetch(session, timeout and max(0, end - time.monotonic()))
            if answer is not None:
                return result_of(answer)
        return result_of(self._kept.popleft())

    def _keep_unread(self) -> Call[None]:
        """A stopped server exits once it owes nothing."""
        if session := self._session:
            try:
                with suppress(NothingPending, NoSession):
                    while True:
                        if (answer := (yield from self._fetch(session, None))) is not None:
                            self._kept.append(answer)
            except Unreachable as error:  # it went sooner, and each loss is reported
                self._kept += [error] * (session.accepted - session.received)
            self._session = None

    def _fetch(self, session: ClientSession, timeout: float | None) -> Call[Answer | None]:
        """None if a signal handler has fetched that answer meanwhile."""
        received = session.received
        request = pb.GetOutputRequest(
            session=session.key, timeout_seconds=timeout, received=received, lost_runs=session.lost
        )
        answer: Answer
        try:
            rpc = Rpc("GetOutput", request, deadline_for(timeout))
            answer = read_result((yield from self._ask(session, rpc)))
        except StagelineError as error:
            if not error.id and session.received == received:
                raise
            answer = error
        return answer if session.claim(received) else None

    def _open(self, timeout: float | None) -> Call[ClientSession]:
        while not (session := self._session):
            opened = yield Rpc("SetInput", pb.SetInputRequest(), deadline_for(timeout))
            session = ClientSession(opened.session)
            self._session = self._session or session
            if self._session is not session:  # another call was first
                request = pb.SetInputRequest(session=session.key, close=True)
                yield Rpc("SetInput", request, deadline_for(timeout))
        return session

    def _ask(self, session: ClientSession, rpc: Rpc) -> Call[Any]:
        try:
            return (yield rpc)
        except NoSession:
            if self._session is session:
                self._session = None
            raise


def pauses() -> Iterator[float]:
    """The seconds to wait before each further try."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def _finite(timeout: float | None) -> float:
    check_timeout(timeout)
    return _FOREVER if timeout is None else min(timeout, _FOREVER)


def deadline_for(timeout: float | None) -> float | None:
    return None if timeout is None else _finite(timeout) + _GRACE
