"""Bounds on what a server holds for callers."""

import threading

from stageline.common.waiting import Bell


class Budget:
    """An amount that is held, against a limit. A caller's share also counts towards the whole."""

    def __init__(self, limit: int, whole: "Budget | None" = None) -> None:
        self.held = 0
        self.freed: Bell = whole.freed if whole else Bell()
        self.limit = limit
        self._whole = whole
        self._lock: threading.RLock = whole._lock if whole else threading.RLock()

    def share(self) -> "Budget":
        """A quarter, so that one caller cannot hold up the others."""
        return Budget(max(1, self.limit // 4), self)

    def has_room(self) -> bool:
        whole = self._whole
        return self.held < self.limit and (whole is None or whole.has_room())

    def take(self, size: int) -> bool:
        """Add `size` if it fits the whole. Anything fits into an empty one, or it never would."""
        with self._lock:
            whole = self._whole or self
            if fits := not whole.held or whole.held + size <= whole.limit:
                self._change(size)
            return fits

    def add(self, size: int) -> None:
        with self._lock:
            self._change(size)

    def remove(self, size: int) -> None:
        self.add(-size)
        self.freed.ring()

    def close(self) -> None:
        """From now on this share does not count towards the whole."""
        with self._lock:
            self._change(-self.held)
            self._whole = None
        self.freed.ring()

    def _change(self, size: int) -> None:
        """What a share holds beyond its limit was under way already, and holds up only itself."""
        before, self.held = self.held, self.held + size
        if self._whole:
            self._whole._change(min(self.held, self.limit) - min(before, self.limit))
