"""`stream`, over the Stream RPC."""

import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from stageline.client.connection import Connection
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.arrays import Inputs, as_arrays
from stageline.proto.errors import StagelineError
from stageline.proto.messages import add_tensors, read_result
from stageline.proto.status import read_error
from stageline.proto.stream import Answer, End, Stream

_WINDOW = 256  # by default the server's flow control sets the pace, and this is seldom reached


class RemoteStream(Stream[Inputs, None]):
    """Responses come in the order of the requests, so a request needs no record of its own."""

    def __init__(
        self, connection: Connection, source: Iterable[Inputs], max_in_flight: int | None
    ) -> None:
        super().__init__(source, _WINDOW if max_in_flight is None else max_in_flight)
        self._connection = connection
        self._outgoing: queue.SimpleQueue[pb.StreamRequest | None] = queue.SimpleQueue()
        self._taken = threading.Semaphore()  # so that one request at most waits for the wire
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
            self._call = self._connection.call("Stream", self._requests())
            try:
                self._call.add_done_callback(self._on_done)
                if self._cancelled:
                    self._call.cancel()
                yield
            finally:
                self._call.cancel()
                self._outgoing.put(None)
                self._taken.release()

    def _requests(self) -> Iterator[pb.StreamRequest]:
        for request in iter(self._outgoing.get, None):
            self._taken.release()
            yield request

    def _on_done(self, call: grpc.Call) -> None:
        # The caller may be waiting for the source, and would not see the call end.
        self._owed.put(End(self._connection.error_of(call)))

    def _submit(self, item: Inputs) -> None:
        request = pb.StreamRequest()
        add_tensors(request.inputs, as_arrays(item).items())
        self._connection.check_size(request)
        self._taken.acquire()
        self._owed.put(None)
        self._outgoing.put(request)

    def _collect(self, pending: None) -> Answer:
        response: pb.StreamResponse = next(self._call)
        if response.HasField("result"):
            return read_result(response.result)
        error = read_error(response.error)
        return error if isinstance(error, StagelineError) else StagelineError(error)
