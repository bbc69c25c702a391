"""What a client knows of its session on the server."""

import itertools
import threading

from stageline.client.connection import Connection
from stageline.proto import pipeline_pb2 as pb


class ClientSession:
    """A session's key, and the counts that keep results in step with runs when replies get lost."""

    def __init__(self, connection: Connection, key: str) -> None:
        self.connection, self.key = connection, key
        self.accepted = self.received = 0  # runs, and their answers
        self.new_tag = itertools.count(1).__next__
        self.lost: list[pb.Tags] = []  # as ranges, so that a loop of retries takes no room
        self._lock = threading.RLock()

    def lose(self, tag: int) -> None:
        """Note that a run got no reply. The list is replaced whole, so reading it needs no lock."""
        with self._lock:
            first = next((each.first for each in self.lost if each.last == tag - 1), tag)
            last = next((each.last for each in self.lost if each.first == tag + 1), tag)
            others = [each for each in self.lost if not first <= each.first <= last]
            self.lost = [*others, pb.Tags(first=first, last=last)]

    def claim(self, received: int) -> bool:
        """Count the answer to a request that said `received`, unless another call has done so."""
        self.received += (is_new := self.received == received)  # no signal is handled in this line
        return is_new
