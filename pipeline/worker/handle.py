"""One life of one worker, as its parent sees it: its reports, and its end."""

import ctypes
import logging
import math
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

from stageline.common.arrays import Array
from stageline.common.waiting import LONGEST_WAIT
from stageline.pipeline.worker.linux import receive_at_once
from stageline.pipeline.worker.protocol import LogLine, Report, Task, read_reports

KILL_TIMEOUT = 30.0  # a process that is stuck in a driver can outlast SIGKILL
_EXIT_GRACE = 2.0  # how long an idle worker gets to exit by itself
_READ = 1 << 16
_outcome = attrgetter("outcome")

log = logging.getLogger("stageline.stage")  # for users' own lines


class WorkerHandle(ABC):
    """The parent's end of a worker. One thread at a time receives. Any may kill."""

    def __init__(self, reports: socket.socket) -> None:
        self.reports = reports
        self.born = time.monotonic()
        self.latest: Report | None = None
        self.has_run = False  # it has come through a run, whatever the outcome
        self.is_drained = True  # the last `receive` found nothing, not even a line of the log
        self.silent = threading.Event()  # nothing more will come from it
        self.on_log: Callable[[Report], object] = lambda report: log.log(*LogLine.read(report))
        self._killed_for = ""
        self._ending = Report(0, "dead", error="its worker cannot be killed")
        self._buffer = ctypes.create_string_buffer(_READ)
        self._unread, self._early = b"", deque[Report]()
        self._watcher = threading.Thread(target=self._watch, name="stageline-worker", daemon=True)

    @abstractmethod
    def try_out(self, inputs: Sequence[Array], task: Task = Task.RUN) -> None:
        """Have it work on inputs that are no request's. Its next report says how that went."""

    @abstractmethod
    def outputs(self) -> list[Array]:
        """Those of such a run."""

    @abstractmethod
    def clear(self) -> None:
        """Give back the memory of such runs."""

    @abstractmethod
    def _live(self) -> Report:
        """Return once the worker is gone, and say how it went."""

    @abstractmethod
    def _abort(self) -> None:
        """Have `_live` return soon. This may be called more than once."""

    @property
    def alive(self) -> bool:
        """Whether it may still touch a slot."""
        return self._watcher.is_alive()

    def receive(self) -> list[Report]:
        """The reports that have come."""
        data = receive_at_once(self.reports, self._buffer)
        self.is_drained = not data
        if data is None:
            return []
        if not data:
            self.silent.set()
        reports, self._unread = read_reports(self._unread + data)
        if "log" in map(_outcome, reports):
            for line in (each for each in reports if each.outcome == "log"):
                self.on_log(line)
            reports = [each for each in reports if each.outcome != "log"]
        if reports:
            self.latest = reports[-1]
            self.has_run = self.has_run or any(r.serial and r.outcome != "done" for r in reports)
        return reports

    def next_report(self, timeout: float = math.inf) -> Report:
        """Wait for one report, or for the worker's end. It is killed at the timeout."""
        return next(one_report_each([self], timeout))[1]

    def kill(self, cause: str) -> None:
        """One that has fallen silent is ending by itself, and keeps its own cause."""
        if not self.silent.is_set():
            self._killed_for = self._killed_for or cause
        self._abort()

    def dismiss(self) -> None:
        """Ask an idle worker to exit, where that can be done. Kill any other."""
        self._abort()

    def finish(self) -> Report:
        """Wait until the worker is gone, killing it if that takes long, and say how it went."""
        self._watcher.join(0 if self._killed_for else _EXIT_GRACE)
        self._abort()
        self._watcher.join(KILL_TIMEOUT)
        cause = self._ending.error
        if self._killed_for:
            cause = f"{self._killed_for}, and cannot be killed" if self.alive else self._killed_for
        return self._ending._replace(error=cause)

    def close(self) -> None:
        self.dismiss()
        self.finish()
        self.reports.close()

    def _watch(self) -> None:
        # The socket alone would miss a death, as any forked process can hold its other end open.
        self._ending = self._live()
        self._stop_listening()

    def _stop_listening(self) -> None:
        """It falls `silent` after the reports that have come."""
        with suppress(OSError):
            self.reports.shutdown(socket.SHUT_RD)


def one_report_each(
    workers: Iterable[WorkerHandle], timeout: float
) -> Iterator[tuple[WorkerHandle, Report]]:
    """As they come. A worker that ends first, or is killed at the timeout, reports that."""
    waiting, deadline = list(workers), time.monotonic() + timeout
    while waiting:
        if not any(worker._early for worker in waiting):
            poll = select.poll()
            for worker in waiting:
                poll.register(worker.reports, select.POLLIN)
            poll.poll(1000 * max(0, min(deadline - time.monotonic(), LONGEST_WAIT)))
        for worker in waiting.copy():
            worker._early += worker.receive()
            if worker._early:
                report = worker._early.popleft()
            elif worker.silent.is_set():
                report = worker.finish()
            elif time.monotonic() >= deadline:
                work = "the first run did not finish in" if worker.latest else "it did not load in"
                worker.kill(f"{work} {timeout:g} s; raise `load_timeout`")
                report = worker.finish()._replace(outcome="unavailable")
            else:
                continue
            waiting.remove(worker)
            yield worker, report


def one_way() -> tuple[socket.socket, socket.socket]:
    """Both ends block, whatever default timeout the user's program has set for sockets."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends
