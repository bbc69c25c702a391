"""What every gRPC call passes before its handler runs: the token, the limits, the parser.

It also turns the handler's errors into statuses.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import grpc

from stageline.common.arrays import Array
from stageline.common.errors import InputError, PipelineFull
from stageline.common.waiting import Wait
from stageline.proto import status
from stageline.proto.messages import parse
from stageline.proto.pieces import gather
from stageline.proto.pipeline_pb2 import Tensor
from stageline.server.budget import Budget
from stageline.server.limits import MAX_CALLS, EvictingSet, Limits, weight

_KSERVE = "/inference.GRPCInferenceService/"
_HEALTH = (  # these need no token
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    f"{_KSERVE}ServerLive",
    f"{_KSERVE}ServerReady",
)

Context = grpc.ServicerContext
Handler = Any  # grpc.RpcMethodHandler, which is generic only in its stubs


class Requests(Iterator[Any]):
    """A stream's messages. Each waits for room, and has it until `release` or the next one."""

    def __init__(
        self, data: Iterator[bytes], handler: Handler, method: str, limits: Limits, context: Context
    ) -> None:
        self.waits_for_room = True  # or a message that finds none is refused
        self._data, self._handler, self._method = data, handler, method
        self._limits, self._context, self._wait = limits, context, wait_for(context)
        self._own = Budget(sys.maxsize, limits.buffered)
        self.size = 0  # of the last message

    def __next__(self) -> Any:
        if (data := self.next_bytes()) is None:
            raise StopIteration
        return parse(self._handler.request_deserializer, data)

    def next_bytes(self) -> bytes | None:
        """None at the end."""
        self.release()
        if (data := next(self._data, None)) is not None:
            self._hold(len(data))
        return data

    def next_after_idling(self) -> bytes | None:
        """Likewise, but the call does not count as open meanwhile. None too if it has to end."""
        return self._limits.idle(self._method, self.next_bytes)

    def gather(self, tensors: Iterable[Tensor], max_message: int) -> list[Array]:
        """The data that follows the last message in pieces. With it, that counts as one message."""
        if not (sizes := [each.piecewise_bytes for each in tensors if each.piecewise_bytes]):
            return []
        if (size := self.size + sum(sizes)) > max_message:  # as gRPC refuses a whole one
            details = f"{size:,} bytes in pieces, against {max_message:,}"
            self._context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        self.release()  # so that a slow sender holds up nobody
        gathered = [gather(each, self._data) for each in sizes]
        self._hold(size)
        return gathered

    def release(self) -> None:
        if self._own.held:
            self._own.remove(self._own.held)

    def close(self) -> None:
        self._own.close()

    def _hold(self, size: int) -> None:
        self.size, own = size, self._own
        if not (needed := weight(size)) or own.take(needed):
            return
        if not (self.waits_for_room and self._wait.until(lambda: own.take(needed), own.freed)):
            raise self._limits.no_room(self._method)


class Gate(grpc.ServerInterceptor):
    """The interceptor that applies a server's limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._checks = {method: EvictingSet(MAX_CALLS) for method in _HEALTH}

    def intercept_service(
        self, continuation: Callable[[Any], Handler], details: grpc.HandlerCallDetails
    ) -> Handler:
        if (handler := continuation(details)) is None:
            return None

        def respond_once(messages: Iterator[bytes], context: Context) -> Any:
            (response,) = respond(messages, context)
            return response

        # A single request is taken as a stream too. That way it is read only if it is let in.
        respond, write = partial(self._respond, details, handler), partial(_write, handler)
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(respond, None, write)
        return grpc.stream_unary_rpc_method_handler(respond_once, None, write)

    def _respond(
        self, details: Any, handler: Handler, messages: Iterator[bytes], context: Context
    ) -> Iterator[Any]:
        try:
            with until_sent(context) as held:
                self._admit(details, context, held)
                if handler.request_streaming:
                    requests = Requests(messages, handler, details.method, self._limits, context)
                    yield from handler.stream_stream(held.enter_context(closing(requests)), context)
                    return
                room = held.enter_context(ExitStack())
                request = parse(handler.request_deserializer, self._read(details, messages, room))
                if handler.response_streaming:
                    yield from handler.unary_stream(request, context)
                    return
                reply = _write(handler, handler.unary_unary(request, context))
                if not weight(len(reply)):  # or its caller's next message might find no room yet
                    room.close()
                yield reply
        except status.REPORTED as error:
            message = status.write_error(error)
            context.set_trailing_metadata(((status.ERROR_KEY, message.SerializeToString()),))
            code = status.status_code(error)
            if isinstance(error, PipelineFull) and details.method.startswith(_KSERVE):
                code = grpc.StatusCode.UNAVAILABLE  # as Triton has it
            context.abort(code, message.message)

    def _admit(self, details: Any, context: Context, held: ExitStack) -> None:
        if checks := self._checks.get(details.method):
            checks.add(context, context.cancel)
            held.callback(checks.discard, context)
        else:
            self._limits.authenticate(dict(details.invocation_metadata).get("authorization", ""))
            self._limits.admit_call(details.method, held)

    def _read(self, details: Any, messages: Iterator[bytes], held: ExitStack) -> bytes:
        if (data := next(messages, None)) is None:
            raise InputError("the call has no message")
        if details.method in _HEALTH and weight(len(data)):  # it needs no token, so it gets no room
            raise InputError("the message is too large for a health check")
        self._limits.admit_message(details.method, len(data), held)
        return data


def _write(handler: Handler, reply: Any) -> bytes:
    return reply if type(reply) is bytes else bytes(handler.response_serializer(reply))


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
    """A wait that has the call's own deadline too, by which the admission queue orders it."""
    wait = wait_for(context, timeout)
    wait.shorten(context.time_remaining())
    return wait
