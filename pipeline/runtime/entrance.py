"""The line in which callers wait for room.

It is first come, first served, until the first in line has used up half of the time in which it
needs its result. From then on the newest goes first. Under lasting overload, a strict order would
admit every request just before its deadline, and finish none of them.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from stageline.proto.errors import PipelineFull
from stageline.proto.waiting import Wait

Room = TypeVar("Room")


class Entrance:
    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self.line: dict[Wait, float] = {}  # in order of arrival, each with its half time
        self._invited: Wait | None = None

    def enter(
        self, attempt: Callable[[], Room | None], wait: Wait, deadline: float = math.inf
    ) -> Room:
        """In our turn, call `attempt` under the lock, until it gives something or raises."""
        with self._lock:
            if not self.line and not wait.abandoned and (room := attempt()) is not None:
                return room
            self.line[wait] = (time.monotonic() + deadline) / 2

        def entered() -> bool:
            nonlocal room
            with self._lock:
                room = attempt() if self._invited is wait else None
            return room is not None

        room = None
        try:
            wait.until(entered)
        finally:
            with self._lock:
                del self.line[wait]
                if self._invited in (wait, None):
                    self.invite()
        if room is None:
            raise PipelineFull(
                "the pipeline is full, and the request was not accepted; "
                "try again, wait longer or raise `queue.depth`"
            )
        return room

    def invite(self) -> None:
        """With the lock held: have the next in line try. It invites another as it leaves."""
        self._invited = next(iter(self.line), None)
        if self._invited:
            if self.line[self._invited] < time.monotonic():
                self._invited = next(reversed(self.line))
            self._invited.wake()
