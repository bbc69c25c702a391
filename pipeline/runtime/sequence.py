"""A sequence, as the program that holds the pipeline calls it."""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from stageline.common.arrays import Inputs
from stageline.common.result import Result
from stageline.common.sequence import BUSY, SequenceCalls
from stageline.common.waiting import Wait
from stageline.pipeline.runtime.calls import infer, open_sequence
from stageline.pipeline.runtime.engine import Engine


class LocalSequence(SequenceCalls):
    """An open sequence, which is closed when nothing refers to it any more.

    Each request names the last result that was returned, so one that Ctrl-C took is undone.
    """

    def __init__(self, engine: Engine, check_owner: Callable[[], None]) -> None:
        """`check_owner` is the pipeline's method, and so keeps that from being collected."""
        self._engine, self._check_owner = engine, check_owner
        self._turn, self._last = threading.RLock(), 0
        self._sequence = open_sequence(engine, Wait())
        weakref.finalize(self, self._sequence.close).atexit = False

    def infer(self, inputs: Inputs, *, timeout: float | None = None) -> Result:
        self._check_owner()
        wait = Wait(timeout)
        try:
            left = min(max(0, wait.deadline - time.monotonic()), threading.TIMEOUT_MAX)
            if not self._turn.acquire(timeout=left):
                raise TimeoutError(BUSY)
            while True:
                result = infer(self._engine, inputs, wait, self._sequence, last := self._last)
                if self._last == last:  # or a signal handler's call has taken its place
                    self._last = result.id
                    return result
        finally:
            with suppress(RuntimeError):  # it was not our turn
                self._turn.release()

    def close(self) -> None:
        self._sequence.close()
