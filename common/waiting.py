"""Blocking waits that a deadline, another thread or a signal handler can end."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stageline.common.errors import InputError

Value = TypeVar("Value")

RUN_TIMEOUT = 30.0  # how long `run` waits for room unless told otherwise
LONGEST_WAIT = 86_400  # for one call to the system, which takes no infinity


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise InputError(f"a timeout is None or a number of seconds from 0 up, not {timeout}")
    return timeout


class Bell:
    """A notice that something has changed, on which its listeners look at it again."""

    def __init__(self) -> None:
        self.listeners: set[Callable[[], None]] = set()

    def ring(self) -> None:
        for listener in self.listeners.copy():
            listener()

    @contextmanager
    def heard_by(self, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener` now, since it may have missed a ring, and on each ring in the block."""
        self.listeners.add(listener)
        try:
            listener()
            yield
        finally:
            self.listeners.discard(listener)


class Wait:
    """The deadline that all blocking steps of one call share. One thread waits on it."""

    def __init__(self, timeout: float | None = None) -> None:
        self.abandoned = False
        self.restart(timeout)
        # Unlike an Event, a SimpleQueue may be used from a signal handler.
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def restart(self, timeout: float | None) -> None:
        self.timeout = check_timeout(timeout)
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout

    def shorten(self, timeout: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + timeout)

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def abandon(self) -> None:
        """End the wait now, because nobody is there to hear the answer."""
        self.abandoned = True
        self.wake()

    def until(self, ready: Callable[[], object], *bells: Bell) -> bool:
        """Ask `ready` now and after every wake or ring, until it is true or the wait is over."""
        for bell in bells:
            bell.listeners.add(self.wake)
        try:
            while not self.abandoned:
                if ready():
                    return True
                left = self.deadline - time.monotonic()
                if left <= 0:
                    break
                try:
                    self._wakes.get(timeout=left if left < threading.TIMEOUT_MAX / 2 else None)
                except queue.Empty:
                    continue
            return False
        finally:
            for bell in bells:
                bell.listeners.discard(self.wake)

    def past_the_end(self, ready: Callable[[], object]) -> None:
        """Go on without a deadline, for something that is sure to come soon and to wake us."""
        while not ready():
            self._wakes.get()


def in_background(job: Callable[[], object]) -> None:
    """Start the job on a thread that gets no signals, and holds none of its caller's locks."""
    try:
        threading.Thread(target=job, name="stageline-job", daemon=True).start()
    except RuntimeError:  # there are no new threads while the interpreter exits
        job()


def uninterrupted(job: Callable[[], Value]) -> Value:
    """Do the job in the background and wait for it. If the caller is interrupted, it goes on."""
    outcome: queue.SimpleQueue[list[Value] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcome.put([job()])
        except BaseException as error:
            outcome.put(error)

    in_background(work)
    if isinstance(found := outcome.get(), BaseException):
        raise found
    return found[0]
