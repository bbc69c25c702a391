"""A client's stream, which the server holds back while too much of its output waits for it."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stageline.common.arrays import Array
from stageline.common.errors import InputError
from stageline.common.result import Result
from stageline.common.stream import Answer, Wanted, answer_size
from stageline.pipeline.runtime.calls import EngineStream, Order
from stageline.pipeline.runtime.request import Request
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import LayoutCache
from stageline.proto.messages import parse, read_tensors
from stageline.proto.pieces import refuse_stray_piece
from stageline.proto.writer import MAX_SHARED, MessageWriter
from stageline.server.gate import Context, Requests
from stageline.server.served import Served


class ServedStream(EngineStream[Any]):
    """A stream whose items come from a call's messages."""

    def __init__(
        self,
        served: Served,
        messages: Requests,
        items: Iterator[Any],
        unpack: Callable[[Any], Order],
    ) -> None:
        super().__init__(served.engine, items, unpack)
        self._served, self._requests, self._unsent = served, messages, served.unsent.share()

    def serve(self, context: Context) -> Iterator[Answer]:
        if context.add_callback(self.abandon):
            yield from self.answers(return_errors=True)

    def abandon(self) -> None:
        super().abandon()
        self._unsent.close()

    def _may_go(self) -> bool:
        # One request at a time is always allowed, whatever other clients leave unread.
        return self._unsent.has_room() or not (self._unanswered or self._unsent.held)

    def _submit(self, item: Any) -> None:
        try:
            self._enter(item)
        finally:
            self._requests.release()
        if not self._may_go():
            self._entering.until(self._may_go, self._unsent.freed)

    def _enter(self, item: Any) -> None:
        super()._submit(item)

    def _on_answer(self, request: Request) -> None:
        self._unsent.add(answer_size(request.answer))
        super()._on_answer(request)

    def _collect(self, pending: Request) -> Answer:
        answer = super()._collect(pending)
        self._unsent.remove(answer_size(answer))
        return answer


class NativeStream(ServedStream):
    """The Stream RPC, in which requests that wait together may share a message, and answers too."""

    def __init__(self, served: Served, messages: Requests, max_message: int) -> None:
        super().__init__(served, messages, self._items(messages), self._read_order)
        self._max_message = max_message
        self._shares = self._in_pieces = False  # what the client takes
        self._wanted: Wanted = None
        self._gathered: list[Array] = []  # for the item being read
        self._is_lone = False  # whether the message of the item being read has no other
        self._layout = LayoutCache()

    def responses(self, context: Context) -> Iterator[bytes]:
        message = b""
        for answer in self.serve(context):
            shares = self._shares
            writer = MessageWriter.of_response(answer, shares, self._in_pieces)
            if writer.apart:  # too large to have fitted behind another
                yield from writer.messages()
                continue
            message += writer.join()
            if not (shares and self._next_fits(MAX_SHARED - len(message))):
                yield message
                message = b""

    def _next_fits(self, room: int) -> bool:
        owed = self._owed[0] if self._owed else None
        result = owed.answer if isinstance(owed, Request) else None
        return type(result) is Result and answer_size(result) <= room

    def _items(self, messages: Requests) -> Iterator[Any]:
        for waiting in map(self._split, iter(messages.next_bytes, None)):
            while waiting:
                yield waiting.popleft()  # so that nothing here keeps a large message alive

    def _split(self, data: bytes) -> deque[Any]:
        if views := self._layout.views(data):
            return deque([dict(zip(self._layout.names, views, strict=True))])
        message: Any = parse(pb.StreamRequest.FromString, data)
        refuse_stray_piece(message)
        shared = message.shared[:]
        if shared and message.inputs:
            raise InputError("a message has either `inputs` or `shared`, not both")
        if len(shared) > 1 and len(data) > MAX_SHARED:
            raise InputError(f"requests can share a message of {MAX_SHARED:,} bytes at most")
        self._shares |= bool(shared)
        self._in_pieces |= message.takes_pieces
        self._wanted = tuple(message.outputs) or self._wanted
        items = deque(shared or [message])
        self._is_lone = len(items) == 1
        if self._is_lone:
            self._gathered = self._requests.gather(items[0].inputs, self._max_message)
        return items

    def _read_order(self, item: Any) -> Order:
        if isinstance(item, dict):
            return item, self._wanted
        gathered, self._gathered = self._gathered, []
        inputs = read_tensors(item.inputs, gathered)
        if self._is_lone:
            write = partial(MessageWriter.of_request, inputs.items(), isinstance(item, pb.Inputs))
            self._layout.store(write, inputs, inputs.values())
        return inputs, self._wanted
