"""A channel to a server, on which failures are Stageline's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from stageline.common.errors import InputError, PipelineStopped, StagelineError
from stageline.proto import pipeline_pb2 as pb
from stageline.proto import pipeline_pb2_grpc
from stageline.proto.credentials import File, check_token, open_channel
from stageline.proto.status import ERROR_KEY, read_error

_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.keepalive_time_ms": 30_000,  # so that a call to a server that has vanished ends
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,  # a new client does not inherit another's back-off
}
_STREAM = "/stageline.v1.Pipeline/Stream"
_CLOSED = "the client has been closed"


class Unreachable(PipelineStopped):
    """The call did not get the server's answer."""


class Connection:
    def __init__(
        self, address: str, token: str | None, ca: File | None, cert: File | None, key: File | None
    ) -> None:
        self._metadata = (
            [] if token is None else [("authorization", f"Bearer {check_token(token)}")]
        )
        self._address = address.removeprefix("grpc://")
        self._channel = open_channel(self._address, _OPTIONS, ca, cert, key)
        self._stub = pipeline_pb2_grpc.PipelineStub(self._channel)
        self._closed = False
        self._stub.Stream = self._channel.stream_stream(_STREAM)

    def call(self, method: str, request: Any, deadline: float | None = None) -> Any:
        """For `Stream`, `request` is an iterator of bytes, and so is the call that this returns."""
        with self.explained():
            return getattr(self._stub, method)(request, deadline, self._metadata)

    def start(self, method: str, request: Any, deadline: float | None) -> Any:
        """Returns gRPC's future. Use both within `explained`."""
        return getattr(self._stub, method).future(request, deadline, self._metadata)

    @contextmanager
    def explained(self) -> Iterator[None]:
        if self._closed:
            raise Unreachable(_CLOSED)
        try:
            yield
        except grpc.RpcError as failure:
            raise self.error_of(failure) from None

    def error_of(self, call: grpc.RpcError | grpc.Call) -> Exception:
        trailers: Any = call.trailing_metadata() or ()
        if error := dict(trailers).get(ERROR_KEY):
            return read_error(pb.Error.FromString(error))
        match call.code():
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
                lost = (
                    f"cannot reach a server at {self._address}; check that it is running and, "
                    "if it has TLS, the certificates"
                )
                return Unreachable(_CLOSED if self._closed else f"{lost} ({call.details()})")
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return TimeoutError(f"the server at {self._address} did not answer in time")
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return too_large(call.details())
            case code:
                return StagelineError(f"{self._address} answered {code.name}: {call.details()}")

    def close(self) -> None:
        self._closed = True
        self._channel.close()


def too_large(sizes: str | None) -> InputError:
    remedy = "send less at once, or raise `server.max_message`"
    return InputError(f"the request is too large; {remedy} ({sizes})")
