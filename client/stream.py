"""`stream`, over the Stream RPC."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import grpc

from stageline.client.connection import Connection, Rpc, too_large
from stageline.common.arrays import Inputs, as_arrays
from stageline.common.stream import Answer, End, Stream
from stageline.common.waiting import Wait, in_background, uninterrupted
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import LayoutCache, read_answers
from stageline.proto.writer import MessageWriter

_WINDOW = 256  # by default the server's flow control sets the pace, and this is seldom reached
_DESCRIBE = Rpc("Describe", pb.DescribeRequest())


class RemoteStream(Stream[Inputs, None]):
    """A stream to a server. Responses come in order, so a request needs no record of its own."""

    def __init__(
        self, connection: Connection, source: Iterable[Inputs], max_in_flight: int | None
    ) -> None:
        super().__init__(source, _WINDOW if max_in_flight is None else max_in_flight)
        self._connection = connection
        self._limits: pb.Description | None = None
        # What waits for the wire always fits into one message.
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued = self._sent = 0  # bytes, each counted by one thread
        self._sending = Wait()
        self._layout = LayoutCache()
        self._answered: deque[Answer] = deque()
        self._call: Any = None

    def abandon(self) -> None:
        self._sending.abandon()
        self._outgoing.put(None)
        if self._call:
            in_background(self._call.cancel)  # the collector may have come from within gRPC

    def _open(self) -> AbstractContextManager[None]:
        uninterrupted(self._start)  # or Ctrl-C could leave a call that nothing refers to
        return nullcontext()

    def _start(self) -> None:
        self._call = self._connection.stream(self._messages())
        self._call.add_done_callback(self._on_done)
        if self._sending.abandoned:
            self._call.cancel()

    def _messages(self) -> Iterator[bytes]:
        while (first := self._outgoing.get()) is not None:
            waiting = [first, *(self._outgoing.get() for _ in range(self._outgoing.qsize()))]
            if None in waiting:
                return
            message = b"".join(filter(None, waiting))
            self._sent += len(message)
            self._sending.wake()
            yield message

    def _on_done(self, call: grpc.Call) -> None:
        # The caller may be waiting for the source, and would not see the call end.
        self._owe(End(self._connection.error_of(call)))

    def _submit(self, item: Inputs) -> None:
        self._limits = self._limits or self._connection.call(_DESCRIBE)
        max_message, max_shared = self._limits.max_message, self._limits.max_shared
        request = MessageWriter.of_request(as_arrays(item).items(), shared=max_shared > 0).join()
        if len(request) > max_message:  # the server would end the whole stream
            raise too_large(f"{len(request):,} bytes, against {max_message:,}")
        room = max(0, max_shared - len(request))
        if self._queued - self._sent > room:
            self._sending.until(lambda: self._queued - self._sent <= room)
        self._queued += len(request)
        self._owed.append(None)  # first, or the call's end could come before its last answer
        self._outgoing.put(request)
        self._collecting.wake()

    def _is_due(self, pending: None) -> bool:
        return True  # the wait is gRPC's

    def _collect(self, pending: None) -> Answer:
        try:
            if not self._answered:
                self._answered += read_answers(next(self._call), self._layout)
        except grpc.RpcError as failure:
            raise self._connection.error_of(failure) from None
        return self._answered.popleft()
