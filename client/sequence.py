"""What a client knows of one of its sequences on the server."""

import weakref
from collections.abc import Hashable
from functools import partial

from stageline.client.connection import Connection, Rpc
from stageline.common.waiting import in_background
from stageline.proto import pipeline_pb2 as pb


class ClientSequence:
    """A sequence's id, and how far it has come. The server undoes a call whose reply was lost.

    Making one opens the sequence, and dropping it closes the sequence.
    """

    def __init__(self, connection: Connection) -> None:
        self.id: str = connection.call(Rpc("OpenSequence", pb.OpenSequenceRequest())).sequence
        self.last = 0  # the id of the last result that has arrived
        self.callers: dict[Hashable, None] = {}  # those that take turns to call, in order
        self.connection = connection
        connection.sequences.add(self.id)
        # The collector may come from within gRPC, and so must not wait for it.
        close = partial(connection.close_sequence, self.id)
        self._on_drop = weakref.finalize(self, in_background, close)
        self._on_drop.atexit = False

    def close(self) -> None:
        self.connection.close_sequence(self.id)
        self._on_drop.detach()
