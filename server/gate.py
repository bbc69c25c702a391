"""What every call passes before its handler runs: the token, the limits, the parser.

It also turns the handler's errors into statuses.
"""

import hmac
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from stageline.common.errors import InputError, NotAuthenticated, PipelineFull
from stageline.common.waiting import Bell, Wait
from stageline.proto import status
from stageline.proto.messages import parse
from stageline.server.budget import Budget
from stageline.server.crowd import Crowd

MAX_CALLS = 512  # of each method, so that none can crowd out another

_KSERVE = "/inference.GRPCInferenceService/"
_HEALTH = (  # these need no token
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    f"{_KSERVE}ServerLive",
    f"{_KSERVE}ServerReady",
)
_SMALL = 16 << 10  # such a message is never refused for its size, so that results can be fetched

Context = grpc.ServicerContext
Handler = Any  # grpc.RpcMethodHandler, which is generic only in its stubs


def _weight(data: bytes) -> int:
    """It is held as it came, as a message, and as arrays."""
    return 3 * len(data) if len(data) > _SMALL else 0


def _serialize(serializer: Callable[[Message], bytes], response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else serializer(response)


class Requests(Iterator[Any]):
    """A stream's messages. Each waits for room, and has it until `release` or the next one."""

    def __init__(self, data: Iterator[bytes], handler: Handler, room: Budget, wait: Wait) -> None:
        self._data, self._handler, self._wait = data, handler, wait
        self._own = Budget(sys.maxsize, room)

    def __next__(self) -> Any:
        return parse(self._handler.request_deserializer, self.next_bytes())

    def next_bytes(self) -> bytes:
        self.release()
        size = _weight(data := next(self._data))
        if size and not self._wait.until(lambda: self._own.take(size), self._own.freed):
            raise StopIteration
        return data

    def release(self) -> None:
        if self._own.held:
            self._own.remove(self._own.held)

    def close(self) -> None:
        self._own.close()


class Gate(grpc.ServerInterceptor):
    def __init__(
        self, token: str | None, max_buffered: int, on_full: Callable[[str], None]
    ) -> None:
        """`on_full` gets the method of each call that there is no room for."""
        self._on_full = on_full
        self.call_ended = Bell()
        self._token = token and token.encode()
        self._requests = Budget(max_buffered)
        self._calls: Counter[str] = Counter()
        self._crowds = {method: Crowd(MAX_CALLS) for method in _HEALTH}
        self._lock = threading.Lock()

    @property
    def is_quiet(self) -> bool:
        """Whether no call is open, other than for health or reflection."""
        with self._lock:
            return all(method.startswith("/grpc.") for method in +self._calls)

    def intercept_service(
        self, continuation: Callable[[Any], Handler], details: grpc.HandlerCallDetails
    ) -> Handler:
        handler = continuation(details)
        if handler is None:
            return None
        write = partial(_serialize, handler.response_serializer)
        # A single request is taken as a stream too. That way it is read only if it is let in.
        if handler.response_streaming:
            stream = partial(self._stream, details, handler)
            return grpc.stream_stream_rpc_method_handler(stream, None, write)
        single = partial(self._single, details, handler)
        return grpc.stream_unary_rpc_method_handler(single, None, write)

    def _single(
        self, details: Any, handler: Handler, messages: Iterator[bytes], context: Context
    ) -> Any:
        with self._admitted(details, context) as held:
            return handler.unary_unary(self._read(details, handler, messages, held), context)

    def _stream(
        self, details: Any, handler: Handler, messages: Iterator[bytes], context: Context
    ) -> Iterator[Any]:
        with self._admitted(details, context) as held:
            if handler.request_streaming:
                requests = Requests(messages, handler, self._requests, wait_for(context))
                held.callback(requests.close)
                yield from handler.stream_stream(requests, context)
            else:
                yield from handler.unary_stream(
                    self._read(details, handler, messages, held), context
                )

    def _read(
        self, details: Any, handler: Handler, messages: Iterator[bytes], held: ExitStack
    ) -> Message:
        if (data := next(messages, None)) is None:
            raise InputError("the call has no message")
        if size := _weight(data):
            if details.method in _HEALTH:  # which needs no token, so it gets no room
                raise InputError("the message is too large for a health check")
            if not self._requests.take(size):
                self._on_full(details.method)
                raise PipelineFull(
                    "too many bytes are waiting, and the request was not accepted; "
                    "try again or raise `server.max_buffered`"
                )
            held.callback(self._requests.remove, size)
        return parse(handler.request_deserializer, data)

    @contextmanager
    def _admitted(self, details: Any, context: Context) -> Iterator[ExitStack]:
        try:
            with until_sent(context) as held:
                if crowd := self._crowds.get(details.method):
                    crowd.join(context, context.cancel)
                    held.callback(crowd.leave, context)
                else:
                    self._authenticate(details)
                    self._take_place(details.method, held)
                yield held
        except status.REPORTED as error:
            message = status.write_error(error)
            context.set_trailing_metadata(((status.ERROR_KEY, message.SerializeToString()),))
            code = status.status_code(error)
            if isinstance(error, PipelineFull) and details.method.startswith(_KSERVE):
                code = grpc.StatusCode.UNAVAILABLE  # as Triton has it
            context.abort(code, message.message)

    def _authenticate(self, details: Any) -> None:
        if self._token:
            given = dict(details.invocation_metadata).get("authorization", "")
            scheme, _, token = given.encode(errors="replace").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise NotAuthenticated("the token is wrong" if given else "a token is needed")

    def _take_place(self, method: str, held: ExitStack) -> None:
        held.callback(self._count, method, -1)
        if self._count(method, +1) > MAX_CALLS:
            self._on_full(method)
            raise PipelineFull(f"{MAX_CALLS} calls of this kind are open; try again later")

    def _count(self, method: str, change: int) -> int:
        with self._lock:
            self._calls[method] = calls = self._calls[method] + change
        if not calls:
            self.call_ended.ring()
        return calls


@contextmanager
def until_sent(context: Context) -> Iterator[ExitStack]:
    """A stack that unwinds once the reply has left, which can be long after the block has ended."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        if not context.add_callback(stack.close):
            stack.close()


def wait_for(context: Context, timeout: float | None = None) -> Wait:
    """A wait that also ends when the call is cancelled, or its deadline or connection goes."""
    wait = Wait(timeout)
    if not context.add_callback(wait.abandon):
        wait.abandon()
    return wait


def wait_for_result(context: Context, timeout: float | None) -> Wait:
    """It knows the call's own deadline too, which decides its turn at the entrance."""
    wait = wait_for(context, timeout)
    wait.deadline = min(wait.deadline, time.monotonic() + context.time_remaining())
    return wait
