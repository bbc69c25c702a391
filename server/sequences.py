"""The sequences of a server's clients, by their ids."""

import threading

from stageline.common.waiting import Wait
from stageline.pipeline.runtime.calls import open_sequence
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.state import StateSequence

MAX_ENDED = 256  # so many are remembered, to tell a late caller why its sequence has ended

SequenceId = int | str


class Sequences:
    """The open sequences, whose number the engine bounds, and a few that have ended."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sequences: dict[SequenceId, StateSequence] = {}  # oldest first
        self._lock = threading.Lock()

    def open(self, id: SequenceId, wait: Wait) -> StateSequence:
        """It replaces one that has the same id."""
        self.close(id)  # first, since the new one may need its place
        opened = open_sequence(self._engine, wait)
        with self._lock:
            if replaced := self._sequences.pop(id, None):
                replaced.close()
            self._sequences[id] = opened
            for key in [key for key, each in self._sequences.items() if each.ended][:-MAX_ENDED]:
                del self._sequences[key]
        return opened

    def find(self, id: SequenceId) -> StateSequence | None:
        return self._sequences.get(id)

    def close(self, id: SequenceId) -> None:
        if found := self.find(id):
            found.close()
