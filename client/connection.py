"""A channel to a server, on which failures are Stageline's errors."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import grpc
from google.protobuf.message_factory import GetMessageClass

from stageline.common.errors import InputError, PipelineStopped, StagelineError
from stageline.common.memory import reuse_freed_pages
from stageline.common.waiting import Wait, in_background
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.credentials import File, check_token, open_channel
from stageline.proto.status import ERROR_KEY, PIPELINE_KEY, read_error

_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.keepalive_time_ms": 30_000,  # so that a call to a server that has vanished ends
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,  # a new client does not inherit another's back-off
}
_SERVICE = pb.DESCRIPTOR.services_by_name["Pipeline"]
_CLOSED = "the client has been closed"
_MAX_MESSAGE = 2**31 - 1  # which is protobuf's own limit
_CLOSE_SECONDS = 1.0
# Only in its words does gRPC tell a call that found no server from one that lost it. The last is
# for a call that came as the server was closing its port, and that no handler was given.
_UNSEEN = re.compile(
    "failed to connect to all addresses|errors resolving|resolution failed|^CANCELLED$"
)


class Unreachable(PipelineStopped):
    """The error of a call that did not get the server's answer."""


class NotReached(Unreachable):
    """The error of a call that no server has seen."""


class Rpc(NamedTuple):
    """One call of a method, with its request as a message or as a message's bytes."""

    method: str
    request: Any
    deadline: float | None = None


class Connection:
    """A channel to one server, and the token and the pipeline's name that go with each call."""

    def __init__(
        self, address: str, pipeline: str | None, token: str | None, *certificates: File | None
    ) -> None:
        self._metadata = [(PIPELINE_KEY, quote(pipeline))] if pipeline else []
        if token is not None:
            self._metadata.append(("authorization", f"Bearer {check_token(token)}"))
        self._address = address.removeprefix("grpc://")
        self._channel = open_channel(self._address, _OPTIONS, *certificates)
        self._closed = False
        reuse_freed_pages()
        self.sequences: set[str] = set()  # those to close with it
        self._methods: dict[str, Any] = {}
        for method in _SERVICE.methods:
            kind: Any = self._channel.unary_unary
            kind = self._channel.unary_stream if method.server_streaming else kind
            read = GetMessageClass(method.output_type).FromString
            self._methods[method.name] = kind(f"/{_SERVICE.full_name}/{method.name}", None, read)

    def call(self, rpc: Rpc) -> Any:
        with self.explained():
            return self._methods[rpc.method](_bytes(rpc), rpc.deadline, self._metadata)

    def start(self, rpc: Rpc) -> Any:
        """Returns gRPC's future. Use both within `explained`."""
        return self._methods[rpc.method].future(_bytes(rpc), rpc.deadline, self._metadata)

    def stream(self, name: str, messages: Iterator[bytes]) -> Any:
        """Returns gRPC's call, which yields bytes too."""
        with self.explained():
            method: Any = self._channel.stream_stream(f"/{_SERVICE.full_name}/{name}")
            return method(messages, None, self._metadata)

    def responses(self, rpc: Rpc) -> Any:
        """Returns gRPC's call, which yields messages. Use both within `explained`."""
        return self._methods[rpc.method](_bytes(rpc), rpc.deadline, self._metadata)

    @contextmanager
    def explained(self) -> Iterator[None]:
        if self._closed:
            raise Unreachable(_CLOSED)
        try:
            yield
        except grpc.RpcError as failure:
            raise self.error_of(failure) from None
        except ValueError:  # which gRPC raises if the channel has been closed since
            if self._closed:
                raise Unreachable(_CLOSED) from None
            raise

    def error_of(self, call: grpc.RpcError | grpc.Call) -> Exception:
        if self._closed:
            return Unreachable(_CLOSED)
        trailers: Any = call.trailing_metadata() or ()
        if error := dict(trailers).get(ERROR_KEY):
            return read_error(pb.Error.FromString(error))
        match call.code():
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
                return (NotReached if _UNSEEN.search(call.details() or "") else Unreachable)(
                    f"cannot reach a server at {self._address}; check that it is running and, "
                    f"if it has TLS, the certificates ({call.details()})"
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return self.no_answer()
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return too_large(call.details())
            case grpc.StatusCode.UNIMPLEMENTED:
                return StagelineError(
                    f"{self._address} does not know this call; if it is a Stageline server, "
                    f"upgrade it to this client's version ({call.details()})"
                )
            case code:
                return StagelineError(f"{self._address} answered {code.name}: {call.details()}")

    def no_answer(self) -> TimeoutError:
        return TimeoutError(f"the server at {self._address} did not answer in time")

    def close_sequence(self, id: str) -> None:
        def close() -> None:
            if self._tell("CloseSequences", pb.CloseSequencesRequest(sequences=[id])):
                self.sequences.discard(id)

        if id in self.sequences:
            _briefly(close)

    def close(self, session: str) -> None:
        """End the sequences and the session, if there are any, and disconnect."""
        self._closed = True

        def disconnect() -> None:
            with self._channel:
                if ids := self.sequences.copy():
                    self._tell("CloseSequences", pb.CloseSequencesRequest(sequences=ids))
                if session:
                    self._tell("SetInput", pb.SetInputRequest(session=session, close=True))

        _briefly(disconnect)

    def _tell(self, method: str, request: Any) -> bool:
        """Make a call that may fail, since what it frees also expires by itself."""
        with suppress(grpc.RpcError, ValueError):
            self._methods[method](request.SerializeToString(), _CLOSE_SECONDS, self._metadata)
            return True
        return False


def _briefly(job: Callable[[], None]) -> None:
    """Do the job on another thread, and do not wait for it for long.

    A signal handler may have interrupted a call that holds one of gRPC's locks.
    """
    done = Wait(2 * _CLOSE_SECONDS)

    def work() -> None:
        job()
        done.abandon()

    in_background(work)
    done.until(lambda: False)


def _bytes(rpc: Rpc) -> bytes:
    request = rpc.request
    return check_size(request if isinstance(request, bytes) else request.SerializeToString())


def check_size(data: bytes) -> bytes:
    if len(data) > _MAX_MESSAGE:
        raise too_large(f"{len(data):,} bytes")
    return data


def too_large(sizes: str | None) -> InputError:
    remedy = "send less at once, or raise `server.max_message`"
    return InputError(f"the request is too large; {remedy} ({sizes})")
