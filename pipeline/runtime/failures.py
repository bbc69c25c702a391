"""The log of failed requests."""

import logging
import re
import time
from collections.abc import Callable
from functools import partial

from stageline.common.errors import StageError

_BURST, _SECONDS = 10, 60.0

# What an array prints as, or any list of numbers that is too long for a shape.
_VALUES = re.compile(r"\[(?=[^\]]*(?:\d\.|'|(?:\d+[^\w\]]+){8}))[^\]]*\]*")

log = logging.getLogger("stageline.requests")


class FailureLog:
    """A log of up to `_BURST` failures in `_SECONDS`. Its next line counts the others."""

    def __init__(self, offload: Callable[[Callable[[], None]], None]) -> None:
        """`offload` has another thread do the writing, which can block."""
        self._offload = offload
        self._until, self._left, self._skipped = 0.0, 0, 0

    def note(self, error: StageError, traceback: str) -> None:
        if (now := time.monotonic()) >= self._until:
            self._until, self._left = now + _SECONDS, _BURST
        if self._left:
            self._offload(partial(_write, error.id, str(error), traceback, self._skipped))
        self._skipped = 0 if self._left else self._skipped + 1
        self._left = max(0, self._left - 1)


def _write(id: int, message: str, traceback: str, skipped: int) -> None:
    log.warning(
        "a request failed (id %d%s): %s%s",
        id,
        f", after {skipped:,} that were not logged" if skipped else "",
        _VALUES.sub("[...]", message),
        f"\nTraceback (most recent call last):\n{traceback.rstrip()}" if traceback else "",
    )
