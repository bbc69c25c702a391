"""`stream`, over the Stream RPC."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from stageline.client.servers import Servers
from stageline.client.streamcall import StreamCall
from stageline.common.arrays import Inputs, as_arrays
from stageline.common.stream import Answer, End, Wanted
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import LayoutCache, next_answers
from stageline.proto.writer import MessageWriter

_WINDOW = 256  # by default the server's flow control sets the pace, and this is seldom reached


class RemoteStream(StreamCall[None]):
    """A stream to a server. Responses come in order, so a request needs no record of its own."""

    def __init__(
        self, servers: Servers, source: Iterable[Inputs], max_in_flight: int | None, wanted: Wanted
    ) -> None:
        super().__init__(servers, source, _WINDOW if max_in_flight is None else max_in_flight)
        self._opening = pb.StreamRequest(takes_pieces=True, outputs=wanted).SerializeToString()
        # What waits for the wire fits into one message, or is one request with its pieces.
        self._outgoing: queue.SimpleQueue[MessageWriter | bytes | None] = queue.SimpleQueue()
        self._queued = self._sent = 0  # bytes, each counted by one thread
        self._layout = LayoutCache()
        self._answered: deque[Answer] = deque()

    def _end_waits(self) -> None:
        self._outgoing.put(None)

    def _begin_call(self) -> None:
        self._call = self._connection.stream("Stream", self._messages())
        self._call.add_done_callback(self._on_done)

    def _messages(self) -> Iterator[bytes]:
        while (first := self._outgoing.get()) is not None:
            if isinstance(first, MessageWriter):
                yield from first.messages()
                self._count_sent(first.size)
                continue
            waiting: list[Any] = [self._outgoing.get() for _ in range(self._outgoing.qsize())]
            if None in waiting:
                return
            message = b"".join([first, *waiting])
            self._count_sent(len(message))
            yield message

    def _count_sent(self, size: int) -> None:
        self._sent += size
        self._sending.wake()

    def _on_done(self, call: grpc.Call) -> None:
        # The caller may be waiting for the source, and would not see the call end.
        self._owe(End(self._connection.error_of(call)))

    def _submit(self, item: Inputs) -> None:
        limits, inputs = self._limits, as_arrays(item).items()
        request = MessageWriter.of_request(inputs, limits.max_shared > 0, limits.takes_pieces)
        if not self._queued:
            request.prepend(self._opening)
        size = request.size + sum(map(len, request.apart))
        self._check_size(size)
        self._await_backlog(max(0, limits.max_shared - size))
        self._queued += request.size
        self._owed.append(None)  # first, or the call's end could come before its last answer
        self._outgoing.put(request if request.apart else request.join())
        self._collecting.wake()
        if request.apart:
            self._await_backlog(0)  # its pieces are cut from the caller's arrays

    def _await_backlog(self, size: int) -> None:
        if self._queued - self._sent > size:
            self._sending.until(lambda: self._queued - self._sent <= size)

    def _is_due(self, pending: None) -> bool:
        return True  # the wait is gRPC's

    def _collect(self, pending: None) -> Answer:
        try:
            if not self._answered:
                self._answered += next_answers(self._call, self._layout)
        except grpc.RpcError as failure:
            raise self._connection.error_of(failure) from None
        return self._answered.popleft()
