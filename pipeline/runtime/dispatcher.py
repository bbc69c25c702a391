"""The lock that guards the runtime's state, and the threads that work under it.

A user's thread can be stopped at any line: by Ctrl-C, by a signal handler, or by the collector
closing a stream. So it owns nothing that could leak, and it takes the lock only where none of these
can do harm. Otherwise it posts a message, in one step, for the dispatcher's thread to act on.
"""

import os
import queue
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from stageline.common.waiting import LONGEST_WAIT
from stageline.pipeline.worker.linux import wait_your_turn

Value = TypeVar("Value")
Action = Callable[[], object]
Jobs = queue.SimpleQueue[Action | None]

_SMALL = 1 << 20  # bytes that take less time to copy than handing them to another thread does
_COPIERS = 3
_MAX_LOG_LINES = 10_000  # lines that wait for a log that is stuck; further ones are dropped


class RuntimeThread(threading.Thread):
    """A thread that the end of a pipeline waits for, and that therefore must not wait for it."""

    def __init__(self, role: str, target: Action) -> None:
        super().__init__(target=target, name=f"stageline-{role}", daemon=True)


class _Alarm:
    """An eventfd. It closes when nobody has it any more, so its number is never another file's."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)


class Dispatcher:
    """An event loop. It calls `advance` after any events, and by the time that this last returned.

    `crashed` gets the exceptions of actions, which can only be our own bugs.
    """

    def __init__(self, advance: Callable[[], float], crashed: Callable[[Exception], None]) -> None:
        self._advance, self._crashed = advance, crashed
        self._lock: Any = threading.RLock()
        self._main = threading.main_thread().ident
        self._posted: deque[Action] = deque()
        self._copies, self._log_lines = Jobs(), Jobs()
        self._readers: dict[int, Action] = {}
        self._due = 0.0  # when the thread wakes by itself
        self._alarm: _Alarm | None = _Alarm()  # None once it has stopped
        self._poll = select.epoll()
        self._poll.register(self._alarm.fd, select.EPOLLIN)
        self._readers[self._alarm.fd] = partial(os.eventfd_read, self._alarm.fd)

    @property
    def is_caller(self) -> bool:
        """Whether the present thread is within the runtime, as it can be in a finalizer."""
        return self._lock._is_owned() or isinstance(threading.current_thread(), RuntimeThread)

    def post(self, action: Action) -> None:
        """Have the action done soon, in order. Any thread may call this at any moment."""
        self._posted.append(action)
        if alarm := self._alarm:
            alarm.ring()
        else:
            self.call(self._run_posted)

    def call_or_post(self, action: Action) -> None:
        """Save a wake-up where that is safe. Only the main thread runs signal handlers."""
        if threading.get_ident() == self._main or self._lock._is_owned():
            self.post(action)
        else:
            self.call(action)

    def call(self, action: Callable[[], Value]) -> Value:
        """Do the action now, after those that were posted. Not for threads that get signals."""
        with self._lock:
            if self._posted:
                self._run_posted()
            value = action()
            if (alarm := self._alarm) and self._advance() < self._due:
                self._due = 0.0
                alarm.ring()
            return value

    def run(self, done: Callable[[], bool]) -> None:
        """The dispatcher's thread."""
        wait_your_turn()
        helpers = [*[("copier", self._copies)] * _COPIERS, ("logger", self._log_lines)]
        for role, jobs in helpers:
            RuntimeThread(role, partial(self._run_jobs, jobs)).start()
        while not done():
            events = self._poll.poll(max(0.0, min(self._due - time.monotonic(), LONGEST_WAIT)))
            with self._lock:
                try:
                    for fd, _ in events:
                        if reader := self._readers.get(fd):
                            reader()
                    if self._posted:
                        self._run_posted()
                    self._due = self._advance()
                except Exception as error:
                    self._due = time.monotonic() + 0.1
                    self._crashed(error)
        with self._lock:
            self._alarm = None
            self._poll.close()
            self._run_posted()
        for _, jobs in helpers:
            jobs.put(None)

    # The methods below need the lock to be held.

    def watch(self, link: socket.socket, reader: Action) -> None:
        self._poll.register(link, select.EPOLLIN)
        self._readers[link.fileno()] = reader

    def unwatch(self, link: socket.socket) -> None:
        if self._readers.pop(link.fileno(), None):
            self._poll.unregister(link)

    def copy(
        self,
        size: float,
        job: Callable[[], Value],
        then: Callable[[Value], None],
        otherwise: Callable[[Exception], None],
    ) -> None:
        """Do a job that moves `size` bytes: a large one outside the lock, so that others go on."""
        if size <= _SMALL:
            _attempt(job, then, otherwise)()
        else:
            self._copies.put(lambda: self.call(_attempt(job, then, otherwise)))

    def log(self, write: Action) -> None:
        """Have a thread do it that nothing waits for, since a log can block. Needs no lock."""
        if self._log_lines.qsize() < _MAX_LOG_LINES:
            self._log_lines.put(write)

    def _run_posted(self) -> None:
        """Those that come meanwhile have rung the alarm, and wait for the next `advance`.

        So a caller that a cancellation has woken finds its room free again.
        """
        for _ in range(len(self._posted)):
            if self._posted:  # once the thread has stopped, `post` comes here from within an action
                self._posted.popleft()()

    def _run_jobs(self, jobs: Jobs) -> None:
        while job := jobs.get():
            try:
                job()
            except Exception as error:
                self.post(partial(self._crashed, error))
            del job  # it holds a request, and the next may be long in coming


def _attempt(
    job: Callable[[], Value], then: Callable[[Value], None], otherwise: Callable[[Exception], None]
) -> Action:
    try:
        return partial(then, job())
    except (MemoryError, OSError, ValueError) as error:
        return partial(otherwise, error)
