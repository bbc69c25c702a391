"""A limit on what needs no token."""

import threading
from collections.abc import Callable, Hashable


class Crowd:
    """The open calls or connections of one kind. Past the limit, the oldest is ended.

    Anyone can open them and send nothing. If the newest were refused, the idle would keep out
    every probe, which needs its place only for a moment.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._members: dict[Hashable, Callable[[], object]] = {}
        self._lock = threading.Lock()

    def join(self, member: Hashable, end: Callable[[], object]) -> None:
        """`end` must not block. It is never called once `leave` has returned."""
        with self._lock:
            self._members[member] = end
            if len(self._members) > self._limit:
                self._members.pop(next(iter(self._members)))()

    def leave(self, member: Hashable) -> None:
        with self._lock:
            self._members.pop(member, None)
