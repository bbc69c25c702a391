"""What the client's streams share: one streaming call, from its start to its cancellation."""

from abc import abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from stageline.client.connection import Connection, Rpc, too_large
from stageline.client.servers import Servers
from stageline.common.arrays import Inputs
from stageline.common.errors import PipelineStopped
from stageline.common.stream import Pending, Stream
from stageline.common.waiting import Wait, in_background, uninterrupted
from stageline.proto import pipeline_pb2 as pb


class StreamCall(Stream[Inputs, Pending]):
    """A stream over one call, to the first server that accepts it."""

    def __init__(self, servers: Servers, source: Iterable[Inputs], window: int) -> None:
        super().__init__(source, window)
        self._servers = servers
        self._sending = Wait()
        self._call: Any = None

    def abandon(self) -> None:
        self._sending.abandon()
        self._end_waits()
        if self._call:
            in_background(self._call.cancel)  # the collector may have come from within gRPC

    @abstractmethod
    def _begin_call(self) -> None:
        """Make `_call` on `_connection`, and listen to it."""

    @abstractmethod
    def _end_waits(self) -> None:
        """Release the threads that wait for anything but `_sending`."""

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_message):  # the server would end the whole stream
            raise too_large(f"{size:,} bytes, against {limit:,}")

    def _open(self) -> AbstractContextManager[None]:
        uninterrupted(self._start)  # or Ctrl-C could leave a call that nothing refers to
        return nullcontext()

    def _start(self) -> None:
        self._connection, self._limits = self._servers.first_to_accept(_described)
        self._begin_call()
        if self._sending.abandoned:
            self._call.cancel()


def _described(connection: Connection) -> tuple[Connection, pb.Description]:
    """A server that is draining still describes itself."""
    description: pb.Description = connection.call(Rpc("Describe", pb.DescribeRequest()))
    if description.refusal:
        raise PipelineStopped(description.refusal)
    return connection, description
