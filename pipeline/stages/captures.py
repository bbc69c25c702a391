"""The bounded cache of what a stage has captured."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

MAX_CAPTURES = 256

Capture = TypeVar("Capture")


class Captures(Generic[Capture]):
    """An LRU cache that returns what it drops, for its owner to release."""

    def __init__(self) -> None:
        self._captures: OrderedDict[Hashable, Capture] = OrderedDict()

    def get(self, key: Hashable) -> Capture | None:
        capture = self._captures.get(key)
        if capture is not None:
            self._captures.move_to_end(key)
        return capture

    def add(self, key: Hashable, capture: Capture) -> list[Capture]:
        """Returns what was dropped to make room."""
        self._captures[key] = capture
        return [self._captures.popitem(last=False)[1]] if len(self._captures) > MAX_CAPTURES else []

    def drop(self, key: Hashable) -> list[Capture]:
        return [self._captures.pop(key)] if key in self._captures else []

    def clear(self) -> list[Capture]:
        dropped = list(self._captures.values())
        self._captures.clear()
        return dropped
