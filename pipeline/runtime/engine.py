"""Takes each request from the entrance to its answer, by doing what the scheduler decides."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.batch import Batch, Piece, collect
from stageline.pipeline.runtime.crash import explain_crash
from stageline.pipeline.runtime.entrance import Entrance
from stageline.pipeline.runtime.ledger import Ledger
from stageline.pipeline.runtime.member import Member
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.pool import Pool
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.scheduler import Scheduler
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.signature import Signature
from stageline.pipeline.stages.stage import MODES
from stageline.pipeline.ticket import Receipt
from stageline.proto.arrays import Array
from stageline.proto.errors import InputError, PipelineStopped, StageError
from stageline.proto.result import Result
from stageline.proto.stream import Answer
from stageline.proto.waiting import Bell, Wait


class Unsupported(StageError):
    """The stage's device can never do what the request asked, whatever its values were."""


class Engine:
    """Callers' threads use `submit`, `cancel` and `drain`. The rest is for the supervisor's thread.

    Whichever thread holds the lock sends the tickets that are due, so a request reaches its first
    worker without waking anyone else. With batching it goes to the `pool` instead, and the
    supervisor's thread fills the slots. Tensors are copied outside the lock, by the slot's owner.
    """

    def __init__(
        self, plan: Plan, depth: int, slots: Sequence[Slot], alarm: int, crash_dir: Path | None
    ) -> None:
        self.plan = plan
        self.signature = Signature(plan.inputs)
        self.pool: Pool | None = None
        self.refusal: str | None = None  # why no more work is taken
        self.refusing = Bell()  # rung when that is set
        self.drain_deadline = math.inf
        self.warming = True
        self.held = False  # nobody enters, so that the pipeline runs empty
        self.samples: dict[int, list[Array]] = {}  # by stage: inputs that it ran while warming
        self._crash_dir = crash_dir
        self._slots = slots
        self._alarm = alarm
        self._lock = threading.Lock()
        self._entrance = Entrance(self._lock)
        self._scheduler = Scheduler(plan.replica_counts, depth, len(slots), plan.remote)
        self._workers: dict[tuple[int, int], Member] = {}  # by stage and replica
        self._batches: dict[int, Batch] = {}  # by slot
        self._names = tuple(spec.name for spec in plan.outputs)
        self._broken = self._ended = False
        self._unclaimed = Bell()
        self.ledger = Ledger(plan, self._scheduler)

    def end_warm_up(self) -> None:
        """It leaves no trace in the ids and the metrics."""
        self.warming = False
        self.ledger = Ledger(self.plan, self._scheduler)

    @property
    def metrics(self) -> Metrics:
        return self.ledger.metrics

    @property
    def capacity(self) -> int:
        """How many requests it takes to fill the pipeline."""
        return len(self._slots) * (self.pool.max_size if self.pool else 1)

    @property
    def busy(self) -> bool:
        return bool(self.ledger.open)

    def touch(self) -> None:
        self.ledger.last_active = time.monotonic()

    def check_open(self) -> None:
        if self.refusal:
            raise PipelineStopped(self.refusal)

    def submit(self, request: Request, inputs: Sequence[Array], wait: Wait) -> None:
        """Wait for room, copy the inputs in and accept the request. If this raises, it did not."""
        if self.pool:
            copies = [array.copy() for array in inputs]
            join = partial(self._join_pool, self.pool, request, copies)
            self._entrance.enter(join, wait, request.deadline)
            return
        slot = self._entrance.enter(self._claim, wait, request.deadline)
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
            self.ledger.accept(request, admitted)
            self._launch(Batch([Piece(request)]), slot)
            if not self._workers:
                self._wake_supervisor()

    def cancel(self, request: Request) -> None:
        """Does nothing to a request that is answered already, or was never accepted."""
        with self._lock:
            self._answer(
                request, PipelineStopped(f"request {request.id} was cancelled"), "cancelled"
            )
            if self.refusal or self.held or self.pool:  # that may end a wait, or let a batch go
                self._wake_supervisor()

    def drain(self, timeout: float, reason: str = "the pipeline has been stopped") -> None:
        """Refuse new work, and give accepted work `timeout` at most. Does not wait."""
        with self._lock:
            self._refuse(timeout, reason)
        self.refusing.ring()

    def hold(self, held: bool) -> None:
        with self._lock:
            self.held = held
            self._invite()

    def wake_supervisor(self) -> None:
        with self._lock:
            self._wake_supervisor()

    def attach(self, worker: Member) -> None:
        """Send tickets to this worker from now on."""
        with self._lock:
            self._workers[worker.stage, worker.replica] = worker
            self._scheduler.join(worker.stage, worker.replica)
            self._dispatch()
            self.touch()

    def detach_if_idle(self) -> bool:
        """Hold tickets back from now on, and give the slots' memory back."""
        with self._lock:
            if self.busy or not self._scheduler.idle:
                return False
            while self._workers:
                self._scheduler.leave(*self._workers.popitem()[0])
            for slot in self._slots:
                slot.empty()
            return True

    def launch_batches(self) -> float:
        """Send the batches that are due. Returns when the next one will be, if nothing happens."""
        while self.pool:
            with self._lock:
                if not self._scheduler.has_room:
                    break
                hungry = self._scheduler.hungry
                hurry = self.refusal or self.held
                batch = self.pool.take(hungry, math.inf if hurry else time.monotonic())
                if batch is None:
                    return self.pool.deadline if hungry else math.inf
                slot = self._scheduler.claim()
                assert slot is not None
            try:
                self._slots[slot].write(range(len(self.plan.inputs)), batch.join(), keep=())
            except MemoryError as error:
                with self._lock:
                    self._unclaim(slot)
                    self._fail(batch, 0, f"the request is too large: {error}")
            else:
                with self._lock:
                    self._launch(batch, slot)
        return math.inf

    def on_receipts(self, worker: Member, receipts: Sequence[Receipt]) -> None:
        stage, replica = worker.stage, worker.replica
        runs, finished = self.metrics.stages[stage].runs, []
        with self._lock:
            worker.tickets -= len(receipts)
            for receipt in receipts:
                ran = receipt.outcome in MODES
                seconds = receipt.compute + receipt.copy
                slot, out = self._scheduler.finish(stage, replica, ran, seconds)
                batch = self._batches[slot]
                batch.charge(stage, replica, receipt)
                if ran:
                    runs[receipt.outcome] += 1
                    if self.warming:
                        self._keep_sample(stage, self._slots[slot])
                if receipt.outcome == "lost" and batch.requests and not self._broken:
                    self._scheduler.start_over(slot)
                elif out:
                    finished.append((slot, self._take_out(slot), receipt))
            self._dispatch()
        if finished:
            self._deliver(stage, finished)

    def _deliver(self, stage: int, finished: Sequence[tuple[int, Batch, Receipt]]) -> None:
        """Copy the results out of slots that have left the lines, and answer their requests."""
        answers: list[tuple[Request, Answer]] = []
        failures = []
        for slot, batch, receipt in finished:
            if receipt.outcome not in MODES:
                kind = Unsupported if receipt.outcome == "unsupported" else StageError
                failures.append((batch, receipt.error or receipt.outcome, kind))
            elif batch.requests:
                try:
                    answers += self._read_answers(batch, self._slots[slot])
                except (MemoryError, ValueError) as error:
                    failures.append((batch, f"its result cannot be delivered: {error}", StageError))
            self._slots[slot].trim()
        with self._lock:
            for slot, _, _ in finished:
                self._scheduler.release(slot)
            self._invite()
            for request, answer in answers:
                self._answer(request, answer, "ok" if type(answer) is Result else "error")
            for batch, problem, kind in failures:
                self._fail(batch, stage, problem, kind)

    def on_death(self, worker: Member, cause: str) -> None:
        """Its requests wait for another worker, unless one of them is to blame."""
        post = stage, _ = worker.stage, worker.replica
        # The replicas on another machine go down with it, and we hear of them one at a time.
        since = worker.born if self.plan.stages[stage].site else math.inf
        with self._lock:
            del self._workers[post]
            first = self._scheduler.running(*post)
            evict = (
                first is not None
                and self._slots[first].started
                and self._batches[first].blame(stage, since)
            )
            out = self._scheduler.leave(*post, evict)
            self._dispatch()
            batches = {slot: self._take_out(slot) for slot in out}
        for slot, batch in batches.items():
            if batch.requests and len(batch.pieces) == 1:
                inputs = {x.name: self._slots[slot].read(i) for i, x in enumerate(self.plan.inputs)}
                cause = explain_crash(cause, inputs, self._crash_dir)
            with self._lock:
                self._scheduler.release(slot)
                self._invite()
                self._fail(batch, stage, cause)

    def give_up(self, stage: int, cause: str, drain_timeout: float) -> None:
        """Fail the requests that need the stage, let those past it finish, and take no more."""
        with self._lock:
            self._broken = True
            self._refuse(
                drain_timeout, f"the pipeline has failed: {self.plan.stages[stage]}: {cause}"
            )
            batches = [self._batches[slot] for slot in reversed(self._scheduler.upstream(stage))]
            pooled = [Batch([Piece(each)]) for each in self.pool.requests] if self.pool else []
            for batch in batches + pooled:
                self._fail(batch, stage, cause)
        self.refusing.ring()

    def end(self) -> None:
        """After `drain`: fail what is left. From then on nobody touches a slot or the alarm."""
        with self._lock:
            self._ended = True
            for request in self.ledger.open.copy():
                error = PipelineStopped(f"request {request.id} did not finish: {self.refusal}")
                self._answer(request, error, "error")
        wait = Wait(timeout=10)  # for callers that are in the middle of a copy
        wait.until(lambda: not self._scheduler.claims, self._unclaimed)

    def _read_answers(self, batch: Batch, slot: Slot) -> Iterator[tuple[Request, Answer]]:
        """For the requests that this batch completes. If it raises, it has yielded nothing."""
        dealt = batch.deal([slot.read(tensor) for tensor in self.plan.results])
        for piece, rows in zip(batch.pieces, dealt, strict=True):
            request, last = piece.request, self.plan.stages[-1]
            try:
                if (outputs := collect(piece, rows)) is not None:
                    yield request, Result(request.id, self._names, outputs)
            except (MemoryError, ValueError) as error:
                yield request, StageError(f"{last}: {error}", request.id, last.name)

    # The methods below need the lock to be held.

    def _claim(self) -> int | None:
        self.check_open()
        return None if self.held else self._scheduler.claim()

    def _unclaim(self, slot: int) -> None:
        self._scheduler.unclaim(slot)
        self._invite()
        self._unclaimed.ring()
        if self.held:
            self._wake_supervisor()

    def _join_pool(self, pool: Pool, request: Request, inputs: Sequence[Array]) -> Pool | None:
        self.check_open()
        if self.held or not pool.has_room:
            return None
        self.ledger.accept(request, time.monotonic())
        pool.add(request, inputs)
        if self._scheduler.has_room:  # or else a receipt will wake it
            self._wake_supervisor()
        return pool

    def _launch(self, batch: Batch, slot: int) -> None:
        self._batches[slot] = batch
        self._slots[slot].withdrawn = not (requests := batch.requests)
        for request in requests:
            request.slots.add(slot)
        self._scheduler.submit(slot)
        self._dispatch()

    def _dispatch(self) -> None:
        for post, slots in () if self._ended else self._scheduler.dispatch().items():
            for slot in slots:
                self._slots[slot].started = False
            self._workers[post].send(slots)
        self._invite()

    def _invite(self) -> None:
        if self._entrance.line and (self.pool or self._scheduler).has_room:
            self._entrance.invite()

    def _keep_sample(self, stage: int, slot: Slot) -> None:
        if stage not in self.samples:
            self.samples[stage] = [slot.read(each).copy() for each in self.plan.stages[stage].reads]

    def _take_out(self, slot: int) -> Batch:
        """A slot has left the lines. It stays ours until we release it."""
        batch = self._batches.pop(slot)
        self._slots[slot].away.clear()
        for request in batch.requests:
            request.slots.discard(slot)
        return batch

    def _fail(
        self, batch: Batch, stage: int, problem: str, kind: type[StageError] = StageError
    ) -> None:
        """A batch of several runs again piece by piece, so that a bad request fails alone."""
        if self.pool and len(batch.pieces) > 1:
            if not self._broken:
                self.pool.retry(batch.pieces)
                return
            problem = f"its batch failed, and {self.refusal}"  # the cause may quote another's data
        plan = self.plan.stages[stage]
        for request in batch.requests:
            self._answer(request, kind(f"{plan}: {problem}", request.id, plan.name), "error")

    def _answer(self, request: Request, answer: Answer, status: str) -> None:
        """With an error, whatever else of the request is under way is withdrawn."""
        if self.ledger.settle(request, answer, status):
            if status != "ok":
                self._withdraw(request)
            request.on_answer(request)

    def _withdraw(self, request: Request) -> None:
        if self.pool:
            self.pool.remove(request)
            self._invite()
        for slot in request.slots:
            if not self._batches[slot].requests:
                self._slots[slot].withdrawn = True
                if self._scheduler.cancel(slot):
                    self._take_out(slot)
        self._dispatch()

    def _refuse(self, timeout: float, reason: str) -> None:
        self.refusal = self.refusal or reason
        self.drain_deadline = min(self.drain_deadline, time.monotonic() + timeout)
        self._entrance.invite()  # the first is turned away, and invites the next as it leaves
        self._wake_supervisor()

    def _wake_supervisor(self) -> None:
        if not self._ended:
            os.eventfd_write(self._alarm, 1)
