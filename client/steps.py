"""Each of a client's calls, as the RPCs that it takes. `Client` and `AsyncClient` carry them out.

A call is a generator. It yields an `Ask` or an `Infer`, and is sent the response or thrown the
error. Or it yields a `Pause`. Ctrl-C may end it at any line, and a signal handler may make another
call there.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from stageline.client.connection import Connection, Rpc, Unreachable, check_size
from stageline.client.sequence import ClientSequence
from stageline.client.servers import Attempts, Servers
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
from stageline.common.stream import Answer, result_of, wanted_of
from stageline.common.waiting import Bell, check_timeout
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_description, read_result
from stageline.proto.writer import MessageWriter

# The server keeps a call's timeout, since only it knows whether a request was accepted or a result
# taken. gRPC's deadline comes this much later, for a server that does not answer at all.
_GRACE = 5.0
_FOREVER = 1e9  # seconds; gRPC cannot wait for infinity
_STOPPED = "the pipeline has been stopped"
_NO_RESULT = "no result came in time; a later get_output() will return it"


class Pause(NamedTuple):
    """A wait of some seconds, which ends early once `ready` is true, at a ring of the bell."""

    seconds: float
    ready: Callable[[], bool] = lambda: False
    bell: Bell = Bell()


class Ask(NamedTuple):
    """One RPC to one server."""

    connection: Connection
    rpc: Rpc


class Infer(NamedTuple):
    """One request for a `Result`, with gRPC's deadline. Each client has its way to send it."""

    connection: Connection
    message: bytes
    apart: list[Array]  # the data that is to follow it in pieces
    deadline: float | None


Value = TypeVar("Value")
Call = Generator[Ask | Infer | Pause, Any, Value]


class Steps:
    """A client's calls and their state. `caller` tells which thread or task is calling."""

    def __init__(self, servers: Servers, caller: Callable[[], Hashable], in_pieces: bool) -> None:
        self._servers, self._caller, self._in_pieces = servers, caller, in_pieces
        self._session: ClientSession | None = None
        self._kept: deque[Answer] = deque()  # what was unread when `stop` ended the server
        self._fetchers: dict[Hashable, None] = {}  # those that take turns to fetch, in order
        self._turn_ended = Bell()

    def close(self) -> None:
        """It blocks for a moment."""
        for connection in self._servers.all:
            connection.close(self._session_on(connection))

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

    def infer(
        self, inputs: Inputs, timeout: float | None, outputs: Iterable[str] | None
    ) -> Call[Result]:
        head = pb.InferRequest(timeout_seconds=check_timeout(timeout), outputs=wanted_of(outputs))
        return self._infer(head, inputs)

    def infer_in(
        self, sequence: ClientSequence, inputs: Inputs, timeout: float | None
    ) -> Call[Result]:
        call = self._infer_in(sequence, inputs, timeout, time.monotonic() + _finite(timeout))
        return self._in_turn(sequence.callers, call, timeout, BUSY)

    def stop(self, timeout: float | None) -> Call[None]:
        check_timeout(timeout)
        for connection in () if self._servers.stopped else self._servers.all:
            request = pb.StopRequest(session=self._session_on(connection), timeout_seconds=timeout)
            yield Ask(connection, Rpc("Stop", request))
        self._servers.stopped = True
        yield from self._in_turn(self._fetchers, self._keep_unread(), None, _NO_RESULT)

    def describe(self) -> Call[dict[str, Any]]:
        _, description = yield from self._anywhere(Rpc("Describe", pb.DescribeRequest()))
        return read_description(description)

    def reload(self) -> Call[None]:
        for connection in self._servers.all:
            yield Ask(connection, Rpc("Reload", pb.ReloadRequest()))
            self._servers.stopped = False

    def metrics(self) -> Call[str]:
        _, described = yield from self._anywhere(Rpc("Describe", pb.DescribeRequest(metrics=True)))
        return str(described.metrics)

    def _session_on(self, connection: Connection) -> str:
        session = self._session
        return session.key if session and session.connection is connection else ""

    def _infer(
        self, head: pb.InferRequest, inputs: Inputs, only: Connection | None = None
    ) -> Call[Result]:
        timeout = head.timeout_seconds if head.HasField("timeout_seconds") else None
        attempts = Attempts(self._servers, timeout, only)
        writer = MessageWriter.of(head, "inputs", as_arrays(inputs).items(), self._in_pieces)
        message = data = check_size(writer.join())
        while True:
            try:
                step = Infer(attempts.connection, message, writer.apart, deadline_for(timeout))
                result: Result = yield step
                return result
            except StagelineError as error:
                pause = attempts.pause_after(error)
            yield Pause(pause)
            # Of a field that a message has twice, the later value counts.
            timeout = attempts.left()
            message = data + pb.InferRequest(timeout_seconds=timeout).SerializeToString()

    def _anywhere(self, rpc: Rpc) -> Call[tuple[Connection, Any]]:
        """The first server that answers, and its response."""
        attempts = Attempts(self._servers, timeout=0)
        while True:
            try:
                return attempts.connection, (yield Ask(attempts.connection, rpc))
            except StagelineError as error:
                attempts.pause_after(error)

    def _infer_in(
        self, sequence: ClientSequence, inputs: Inputs, timeout: float | None, end: float
    ) -> Call[Result]:
        while True:
            left = timeout and max(0, end - time.monotonic())
            last = sequence.last
            head = pb.InferRequest(timeout_seconds=left, sequence=sequence.id, follows=last)
            result = yield from self._infer(head, inputs, sequence.connection)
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
            if self._servers.stopped and not self._session:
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
            rpc = Rpc("SetInput", pb.SetInputRequest(), deadline_for(timeout))
            connection, opened = yield from self._anywhere(rpc)
            session = ClientSession(connection, opened.session)
            self._session = self._session or session
            if self._session is not session:  # another call was first
                request = pb.SetInputRequest(session=session.key, close=True)
                yield Ask(connection, Rpc("SetInput", request, deadline_for(timeout)))
        return session

    def _ask(self, session: ClientSession, rpc: Rpc) -> Call[Any]:
        try:
            return (yield Ask(session.connection, rpc))
        except NoSession:
            if self._session is session:
                self._session = None
            raise


def _finite(timeout: float | None) -> float:
    check_timeout(timeout)
    return _FOREVER if timeout is None else min(timeout, _FOREVER)


def deadline_for(timeout: float | None) -> float | None:
    return None if timeout is None else _finite(timeout) + _GRACE
