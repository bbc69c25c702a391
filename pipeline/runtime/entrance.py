"""The line in which callers wait for room, first come, first served."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from stageline.proto.errors import PipelineFull
from stageline.proto.waiting import Wait

Room = TypeVar("Room")


class Entrance:
    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self._line: deque[Wait] = deque()

    def enter(self, attempt: Callable[[], Room | None], wait: Wait) -> Room:
        """Once first in line, call `attempt` under the lock until it gives something or raises."""
        with self._lock:
            if not self._line and (room := attempt()) is not None:
                return room
            self._line.append(wait)

        def entered() -> bool:
            nonlocal room
            with self._lock:
                room = attempt() if self._line[0] is wait else None
            return room is not None

        room = None
        try:
            wait.until(entered)
        finally:
            with self._lock:
                self._line.remove(wait)
                self.invite()
        if room is None:
            raise PipelineFull(
                "the pipeline is full, and the request was not accepted; "
                "try again, wait longer or raise `queue.depth`"
            )
        return room

    def invite(self) -> None:
        """With the lock held: have the first in line try again."""
        if self._line:
            self._line[0].wake()
