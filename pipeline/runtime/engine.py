"""Takes each request from the entrance to its answer, by doing what the scheduler decides."""

import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from stageline.pipeline.metrics import Metrics
from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.crew import Worker
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.scheduler import Scheduler, Ticket
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.runtime.ticket import Receipt
from stageline.pipeline.signature import Signature
from stageline.proto.arrays import Array
from stageline.proto.errors import (
    InputError,
    PipelineFull,
    PipelineStopped,
    StageError,
    StagelineError,
)
from stageline.proto.result import Result
from stageline.proto.stream import Answer
from stageline.proto.waiting import Bell, Wait


class Unsupported(StageError):
    """The stage's device can never do what the request asked, whatever its values were."""


class Engine:
    """Callers' threads use `submit`, `cancel` and `drain`. The rest is for the supervisor's thread.

    Whichever thread holds the lock sends the tickets that are due, so a request reaches its first
    worker without waking anyone else. Tensors are copied outside the lock, by the slot's owner.
    """

    def __init__(self, plan: Plan, depth: int, slots: Sequence[Slot], alarm: int) -> None:
        self.plan = plan
        self.signature = Signature(plan.inputs)
        self.capacity = len(slots)
        self.refusal: str | None = None  # why no more work is taken
        self.refusing = Bell()  # rung when that is set
        self.drain_deadline = math.inf
        self.last_active = time.monotonic()
        self._slots = slots
        self._alarm = alarm
        self._lock = threading.Lock()
        self._scheduler = Scheduler(len(plan.stages), depth, len(slots))
        self._workers: Sequence[Worker] = ()
        self._entrance: deque[Wait] = deque()
        self._requests: dict[int, Request] = {}  # accepted and not yet answered, by slot
        self._names = tuple(spec.name for spec in plan.outputs)
        self._ended = False
        self._unclaimed = Bell()
        self.forget_history()

    def forget_history(self) -> None:
        """Start the ids and the metrics afresh, so that the warm-up leaves no trace."""
        self._ids = itertools.count(1)
        self.metrics = Metrics(self.plan.stages, self._scheduler.queued)

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def touch(self) -> None:
        self.last_active = time.monotonic()

    def check_open(self) -> None:
        if self.refusal:
            raise PipelineStopped(self.refusal)

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """A block that checks and submits a request. If it is turned away there, count it."""
        try:
            yield
        except (InputError, PipelineFull, PipelineStopped):
            with self._lock:
                self.metrics.requests["rejected"] += 1
            raise

    def submit(self, request: Request, inputs: Sequence[Array], wait: Wait) -> None:
        """Wait for room, copy the inputs in and accept the request. If this raises, it did not."""
        slot = self._claim(wait)
        admitted = time.monotonic()
        try:
            self._slots[slot].write(range(len(inputs)), inputs, keep=())
        except BaseException as error:
            with self._lock:
                self._unclaim(slot)
            if isinstance(error, MemoryError):
                raise InputError(f"the request is too large: {error}") from error
            raise
        with self._lock:
            if self.refusal:
                self._unclaim(slot)
                raise PipelineStopped(self.refusal)
            request.id, request.slot = next(self._ids), slot
            request.queued = self.last_active = time.monotonic()
            self._requests[slot] = request
            self.metrics.admission.observe(admitted - request.arrived)
            request.on_accept(request)
            self._send(self._scheduler.submit(slot))
            if not self._workers:
                os.eventfd_write(self._alarm, 1)

    def cancel(self, request: Request) -> None:
        """Does nothing to a request that is answered already, or was never accepted."""
        with self._lock:
            if self._requests.get(request.slot) is request:
                cancelled = PipelineStopped(f"request {request.id} was cancelled")
                self._withdraw(request, cancelled, "cancelled")

    def drain(self, timeout: float, reason: str = "the pipeline has been stopped") -> None:
        """Refuse new work, and give accepted work `timeout` at most. Does not wait."""
        with self._lock:
            self._refuse(timeout, reason)
        self.refusing.ring()

    def attach(self, workers: Sequence[Worker]) -> None:
        """Send tickets to these workers from now on."""
        with self._lock:
            self._workers = workers
            self._send(self._scheduler.resume())
            self.touch()

    def detach_if_idle(self) -> bool:
        """Hold tickets back from now on, and give the slots' memory back."""
        with self._lock:
            if not self._scheduler.idle:
                return False
            self._workers = ()
            self._scheduler.pause()
            for slot in self._slots:
                slot.empty()
            return True

    def on_receipt(self, stage: int, receipt: Receipt) -> None:
        with self._lock:
            self._workers[stage].tickets -= 1
            slot, out, tickets = self._scheduler.finish(stage, succeeded=not receipt.error)
            self._send(tickets)
            if request := self._requests.get(slot):
                self._observe(request, stage, receipt)
        if not out:
            return
        answer = self._read_answer(request, stage, receipt) if request else None
        self._slots[slot].trim()
        with self._lock:
            if request and answer is not None and request.answer is None:
                self._answer(request, answer, "ok" if isinstance(answer, Result) else "error")
            self._scheduler.release(slot)
            self._invite()

    def on_death(self, stage: int, cause: str, drain_timeout: float) -> None:
        """Fail the requests that need the stage, let those past it finish, and take no more."""
        plan = self.plan.stages[stage]
        with self._lock:
            self._refuse(drain_timeout, f"the pipeline has failed: {plan}: {cause}")
            for slot in reversed(self._scheduler.upstream(stage)):
                if request := self._requests.get(slot):
                    error = StageError(f"{plan}: {cause}", request.id, plan.name)
                    self._withdraw(request, error, "error")
        self.refusing.ring()

    def end(self) -> None:
        """After `drain`: fail what is left. From then on nobody touches a slot or the alarm."""
        with self._lock:
            self._ended = True
            self._scheduler.pause()
            for request in list(self._requests.values()):
                error = PipelineStopped(f"request {request.id} did not finish: {self.refusal}")
                self._withdraw(request, error, "error")
        wait = Wait(timeout=10)  # for callers that are in the middle of a copy
        wait.until(lambda: not self._scheduler.claims, self._unclaimed)

    def _claim(self, wait: Wait) -> int:
        """Callers wait in a line, and only the first one tries for a slot."""
        slot = None

        def claimed() -> bool:
            nonlocal slot
            with self._lock:
                self.check_open()
                if self._entrance[0] is wait:
                    slot = self._scheduler.claim()
            return slot is not None

        with self._lock:
            self.check_open()
            if not self._entrance and (slot := self._scheduler.claim()) is not None:
                return slot
            self._entrance.append(wait)
        try:
            wait.until(claimed, self.refusing)
        finally:
            with self._lock:
                self._entrance.remove(wait)
                self._invite()
        if slot is None:
            raise PipelineFull(
                "the pipeline is full, and the request was not accepted; "
                "try again, wait longer or raise `queue.depth`"
            )
        return slot

    def _read_answer(self, request: Request, stage: int, receipt: Receipt) -> Answer:
        plan = self.plan.stages[stage]
        if receipt.error:
            kind = Unsupported if receipt.outcome == "unsupported" else StageError
            return kind(f"{plan}: {receipt.error}", request.id, plan.name)
        slot = self._slots[request.slot]
        try:
            return Result(request.id, self._names, [slot.read(t).copy() for t in self.plan.results])
        except MemoryError as error:
            return StageError(f"{plan}: no memory for the result: {error}", request.id, plan.name)

    # The methods below need the lock to be held.

    def _refuse(self, timeout: float, reason: str) -> None:
        if not self._ended:
            self.refusal = self.refusal or reason
            self.drain_deadline = min(self.drain_deadline, time.monotonic() + timeout)
            os.eventfd_write(self._alarm, 1)

    def _unclaim(self, slot: int) -> None:
        self._scheduler.unclaim(slot)
        self._invite()
        self._unclaimed.ring()

    def _send(self, tickets: Iterable[Ticket]) -> None:
        for stage, slot in tickets:
            self._workers[stage].send(slot)
        self._invite()

    def _invite(self) -> None:
        if self._entrance and self._scheduler.has_room:
            self._entrance[0].wake()

    def _observe(self, request: Request, stage: int, receipt: Receipt) -> None:
        metrics = self.metrics.stages[stage]
        metrics.wait.observe(receipt.started - request.queued)
        metrics.compute.observe(receipt.compute)
        metrics.copy.observe(receipt.copy)
        if not receipt.error:
            metrics.runs[receipt.outcome] += 1
        request.queued = receipt.started + receipt.compute + receipt.copy

    def _withdraw(self, request: Request, error: StagelineError, status: str) -> None:
        self._answer(request, error, status)
        self._send(self._scheduler.cancel(request.slot))
        if self.refusal and not self._ended:
            os.eventfd_write(self._alarm, 1)  # that may have been the last one to drain

    def _answer(self, request: Request, answer: Answer, status: str) -> None:
        del self._requests[request.slot]
        self.touch()
        self.metrics.requests[status] += 1
        if status == "ok":
            self.metrics.request.observe(self.last_active - request.arrived)
        request.answer = answer
        request.on_answer(request)
