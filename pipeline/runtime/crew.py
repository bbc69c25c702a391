"""A Plan's workers: starts them when due, hears them, and kills those that take too long."""

import math
import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.courier import Courier
from stageline.pipeline.runtime.member import KILL_TIMEOUT, Death, Member
from stageline.pipeline.runtime.process import WorkerProcess
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.ticket import Hello, Receipt
from stageline.proto.arrays import Array

_EXIT_GRACE = 2.0  # how long idle workers get to exit by themselves
_DAY = 86_400


class Post(NamedTuple):
    """A place for one worker at a time."""

    stage: int
    replica: int


# A death has no worker if none could be started.
Event = tuple[Post, Member | None, Hello | list[Receipt] | Death]


class Crew:
    def __init__(
        self,
        plan: Plan,
        slots: Sequence[Slot],
        alarm: int,
        load_timeout: float,
        warming: Callable[[], bool],
    ) -> None:
        """`alarm` is an eventfd with which other threads end a wait in `events`.

        While `warming`, runs may take any time: they include compiling, and have their own limit.
        """
        self._plan, self._slots, self._alarm = plan, slots, alarm
        self._load_timeout, self._warming = load_timeout, warming
        self._workers: dict[int, tuple[Post, Member]] = {}  # by descriptor
        self._due: dict[Post, tuple[float, list[Array] | None]] = {}
        self._next_check = 0.0
        self._poll = select.epoll()
        self._poll.register(alarm, select.EPOLLIN)

    def fill(self, post: Post, delay: float = 0, trial: list[Array] | None = None) -> None:
        """Start a worker after `delay`. It has loaded only once it has run the `trial` inputs."""
        self._due[post] = time.monotonic() + delay, trial
        self._next_check = 0.0

    def events(self, deadline: float) -> Iterator[Event]:
        """Wait for workers to report, for the alarm or for `deadline`, whichever is first."""
        polled = time.monotonic()
        for fd, _ in self._poll.poll(
            max(0.0, min(deadline, self._next_check, polled + _DAY) - polled)
        ):
            if fd == self._alarm:
                os.eventfd_read(fd)
                continue
            post, worker = self._workers[fd]
            if event := worker.receive():
                yield post, worker, event
            if not isinstance(event, list):
                self._next_check = 0.0
                if isinstance(event, Death):  # only now has the engine stopped sending to it
                    self._poll.unregister(fd)
                    del self._workers[fd]
                    worker.close()
        # Workers are judged as of the poll, since any later receipt has not been heard yet.
        if polled >= self._next_check:
            yield from self._start_due(polled)
            checks = [self._check(worker, polled) for _, worker in self._workers.values()]
            starts = [when for when, _ in self._due.values()]
            self._next_check = min([*checks, *starts], default=math.inf)

    def close(self) -> None:
        workers = [worker for _, worker in self._workers.values()]
        for worker in workers:
            worker.dismiss()
        deadline = time.monotonic() + _EXIT_GRACE
        for worker in workers:
            worker.finish(deadline)
            worker.close()
        self._poll.close()

    def _start_due(self, now: float) -> Iterator[Event]:
        for post in [post for post, (when, _) in self._due.items() if when <= now]:
            _, trial = self._due.pop(post)
            try:
                worker = self._start(post, trial)
            except OSError as error:
                yield post, None, Death(f"its worker cannot be started: {error}")
            else:
                self._workers[worker.link.fileno()] = post, worker
                self._poll.register(worker.link, select.EPOLLIN)

    def _start(self, post: Post, trial: list[Array] | None) -> Member:
        if self._plan.stages[post.stage].site:
            return Courier(self._plan, *post, self._slots, trial, self._warming)
        return WorkerProcess(self._plan, *post, self._slots, trial)

    def _check(self, worker: Member, now: float) -> float:
        """Kill the worker if it is overdue. Returns the earliest time at which it next can be."""
        stage = self._plan.stages[worker.stage]
        if worker.killed_for:
            if now >= worker.since + KILL_TIMEOUT:
                raise OSError(f"{stage}: {worker.killed_for}, and cannot be killed")
            return worker.since + KILL_TIMEOUT
        if worker.hello is None:
            limit = self._load_timeout
            cause = f"it did not load in {limit:g} s; raise `load_timeout`"
        elif worker.tickets and not self._warming():
            limit = stage.timeout
            cause = f"its worker hung past the `timeout` of {limit:g} s"
        else:
            return now + stage.timeout
        if now >= worker.since + limit:
            worker.kill(cause)
        return worker.since + limit
