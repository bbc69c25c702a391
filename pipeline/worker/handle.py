"""One life of one worker, as its parent sees it: tickets in, reports out."""

import ctypes
import math
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stageline.common.waiting import LONGEST_WAIT
from stageline.pipeline.worker.linux import receive_at_once, send_at_once
from stageline.pipeline.worker.protocol import TICKET, Report, Task, read_reports

KILL_TIMEOUT = 30.0  # a process that is stuck in a driver can outlast SIGKILL
_EXIT_GRACE = 2.0  # how long an idle worker gets to exit by itself
_READ = 1 << 16


class WorkerHandle(ABC):
    """The parent's end of a worker. One thread may send while another receives. Any may kill."""

    def __init__(self, tickets: socket.socket, reports: socket.socket) -> None:
        self._tickets, self.reports = tickets, reports
        self.born = time.monotonic()
        self.since = self.born  # when it began on its present ticket
        self.has_run = False  # it has come through a run, whatever the outcome
        self.silent = threading.Event()  # nothing more will come from it
        self._sent = self._heard = 0  # the last ticket's serial, and the next report's
        self._killed_for = ""
        self._ending = Report(0, "dead", error="its worker cannot be killed")
        self._buffer = ctypes.create_string_buffer(_READ)
        self._unread, self._early = b"", deque[Report]()
        self._watcher = threading.Thread(target=self._watch, name="stageline-worker", daemon=True)

    @abstractmethod
    def _live(self) -> Report:
        """Return once the worker is gone, and say how it went."""

    @abstractmethod
    def _abort(self) -> None:
        """Have `_live` return soon. This may be called more than once."""

    @property
    def loaded(self) -> bool:
        return self._heard > 0

    @property
    def busy(self) -> bool:
        return self._heard <= self._sent

    @property
    def alive(self) -> bool:
        """Whether it may still touch a slot."""
        return self._watcher.is_alive()

    def send(self, slots: Iterable[int], task: Task = Task.RUN) -> None:
        if self._heard > self._sent:
            self.since = time.monotonic()
        tickets = b""
        for slot in slots:
            self._sent += 1
            tickets += TICKET.pack(self._sent, slot, task)
        send_at_once(self._tickets, tickets)  # if it has died, its silence will say so

    def receive(self) -> list[Report]:
        """The reports that have come. Each is the answer to the oldest ticket, or none is given."""
        if (data := receive_at_once(self.reports, self._buffer)) is None:
            return []
        if not data or self.silent.is_set():
            self.silent.set()
            return []
        reports, self._unread = read_reports(self._unread + data)
        self.since = time.monotonic()
        for count, report in enumerate(reports):
            if not self._sent >= report.serial == self._heard:
                self.kill(f"its worker answered ticket {report.serial} out of turn")
                self.silent.set()
                return reports[:count]
            self._heard += 1
            self.has_run = self.has_run or (report.outcome != "done" and report.serial > 0)
        return reports

    def next_report(self, timeout: float = math.inf) -> Report:
        """Wait for one report, or for the worker's end. It is killed at the timeout."""
        return next(one_report_each([self], timeout))[1]

    def kill(self, cause: str) -> None:
        self._killed_for = self._killed_for or cause
        self._abort()

    def dismiss(self) -> None:
        """Ask an idle worker to exit. Kill one that is loading or running."""
        with suppress(OSError):
            self._tickets.shutdown(socket.SHUT_WR)
            self.reports.shutdown(socket.SHUT_RD)
        if self.busy:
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
        self._tickets.close()
        self.reports.close()

    def _watch(self) -> None:
        # The socket alone would miss a death, as any forked process can hold its other end open.
        self._ending = self._live()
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
                work = "the first run took over" if worker.loaded else "it did not load in"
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
