"""`stream`, over the Stream RPC."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from stageline.client.connection import Connection, too_large
from stageline.common.arrays import Inputs, as_arrays
from stageline.common.stream import Answer, End, Stream
from stageline.common.waiting import Wait
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.layouts import LayoutCache, read_answers
from stageline.proto.writer import MessageWriter

_WINDOW = 256  # by default the server's flow control sets the pace, and this is seldom reached


class RemoteStream(Stream[Inputs, None]):
    """Responses come in the order of the requests, so a request needs no record of its own."""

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
        self._cancelled = False

    def cancel(self) -> None:
        """From another thread than the caller's, whose wait then raises."""
        self._cancelled = True
        if self._call:
            self._call.cancel()

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._connection.explained():
            self._call = self._connection.call("Stream", self._messages())
            try:
                self._call.add_done_callback(self._on_done)
                if self._cancelled:
                    self._call.cancel()
                yield
            finally:
                self._call.cancel()
                self._outgoing.put(None)
                self._sending.abandon()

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
        self._limits = self._limits or self._connection.call("Describe", pb.DescribeRequest())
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
        if not self._answered:
            self._answered += read_answers(next(self._call), self._layout)
        return self._answered.popleft()
