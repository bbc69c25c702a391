"""Takes requests through one Plan's slots and workers, by doing what the scheduler decides."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from stageline.common.arrays import Array
from stageline.common.errors import InputError, PipelineStopped, StageError, StagelineError
from stageline.common.result import Result
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.runtime.batch import Batch, Piece, join_outputs
from stageline.pipeline.runtime.batcher import Batcher
from stageline.pipeline.runtime.crash import explain_crash
from stageline.pipeline.runtime.dispatcher import Dispatcher
from stageline.pipeline.runtime.failures import FailureLog
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.scheduler import Scheduler, depths
from stageline.pipeline.runtime.tracker import RequestTracker
from stageline.pipeline.stages.step import StateLost
from stageline.pipeline.worker.handle import WorkerHandle
from stageline.pipeline.worker.protocol import MAX_SLOTS, PASSED, Report
from stageline.pipeline.worker.slot import Slot

_TOO_LARGE = "the request is too large: {}"
_UNDELIVERED = "its result cannot be delivered: {}"
_TRIM_SECONDS = 2.0
_STRING_BYTES = 1000  # that can be copied in the time that packing one string takes


class Services(NamedTuple):
    """What all instances of a pipeline share."""

    config: Config
    dispatcher: Dispatcher
    tracker: RequestTracker
    metrics: Metrics
    failures: FailureLog


class Router:
    """The requests in one instance: its slots, its scheduler and the workers that are attached.

    Its methods need the dispatcher's lock. Events only change its state, and then `advance` acts.

        admit --> (batcher) --> _fill --> _launch --> on_reports ... --> _deliver --> _collect
    """

    def __init__(self, plan: Plan, services: Services) -> None:
        self.plan = plan
        config, self._dispatcher, self._tracker, self._metrics, self._failures = services
        self.failure = ""  # why a stage cannot come back
        self.held = [[0] * count for count in plan.replica_counts]  # bytes of state, by replica
        self.slots = _create_slots(plan, config.queue.depth)
        self.scheduler = Scheduler(
            plan.replica_counts, config.queue.depth, len(self.slots), plan.remote
        )
        self._batcher = config.batching and Batcher(
            config.batching.max_size, config.batching.max_wait, config.queue.depth
        )
        self._crash_dir = config.crash_dir
        self._inputs = range(len(plan.inputs))
        self._names = tuple(spec.name for spec in plan.outputs)
        self._workers: dict[tuple[int, int], WorkerHandle] = {}  # by stage and replica
        self._batches: dict[int, Batch] = {}  # by slot, for those in the scheduler's lines
        self._errors = self._tracker.errors
        self._next_trim = 0.0

    @property
    def has_room(self) -> bool:
        return (self._batcher or self.scheduler).has_room

    @property
    def busy(self) -> bool:
        """Whether a request still wants something of it."""
        pooled = self._batcher and self._batcher.pieces
        return bool(self.copying or pooled or any(each.requests for each in self._batches.values()))

    @property
    def copying(self) -> bool:
        """Whether any slot is being filled or read in this process."""
        return len(self.scheduler.free) + len(self._batches) < len(self.slots)

    def admit(self, request: Request) -> None:
        if not self._batcher:
            self._fill(Batch([Piece(request, 0, request.inputs, killed=request.killed)]))
        elif self._tracker.accept(request):
            self._batcher.add(request)

    def advance(self, now: float, hurry: bool) -> float:
        """Start all that can start. Returns when there will be more to do, if nothing happens."""
        if self._errors != self._tracker.errors:
            self._withdraw_answered()
        self._send_tickets()
        due = self._launch_batches(self._batcher, now, hurry) if self._batcher else math.inf
        if not self._workers:
            return due
        if now >= self._next_trim:
            self._next_trim = now + _TRIM_SECONDS
            for slot in self.scheduler.free:
                self.slots[slot].trim()
        return min(due, self._next_trim)

    def attach(self, stage: int, replica: int, worker: WorkerHandle) -> None:
        """Send tickets to this worker from now on."""
        self._workers[stage, replica] = worker
        self.scheduler.join(stage, replica)

    def on_reports(self, stage: int, replica: int, reports: Sequence[Report]) -> None:
        runs = self._metrics.stages[stage].runs
        for report in reports:
            ran = report.outcome in PASSED
            slot, out = self.scheduler.finish(stage, replica, ran, report.compute + report.copy)
            batch = self._batches[slot]
            batch.charge(stage, replica, report)
            if report.outcome in runs:
                runs[report.outcome] += 1
            if ran:
                self.held[stage][replica] = report.held
            if not out:
                continue
            if report.outcome == "lost" and batch.requests and not self.failure:
                self.scheduler.start_over(slot)
            elif ran and batch.requests:
                self._deliver(slot, stage, self._take_out(slot))
            else:
                self._fail(slot, stage, self._take_out(slot), report)

    def detach(self, stage: int, replica: int, death: Report) -> None:
        """A worker is gone. Its requests wait for another, unless one of them is to blame."""
        worker, self.held[stage][replica] = self._workers.pop((stage, replica)), 0
        # The replicas on another machine go down with it, and we hear of them one at a time.
        since = worker.born if self.plan.stages[stage].site else math.inf
        first = self.scheduler.running(stage, replica)
        evict = (
            first is not None
            and self.slots[first].started
            and self._batches[first].blame(stage, since)
        )
        for slot in self.scheduler.leave(stage, replica, evict):
            batch = self._take_out(slot)
            if batch.pieces[0].request.lane is not None:  # its inputs alone reproduce nothing
                self._fail(
                    slot, stage, batch, _failed(f"{death.error}, for the second time on this step")
                )
            elif batch.requests and len(batch.pieces) == 1:
                self._fail_after_crashes(slot, stage, batch, death)
            else:
                self._fail(slot, stage, batch, death)

    def give_up(self, stage: int, cause: str) -> None:
        """Fail the requests that need the stage, and let those past it finish."""
        self.failure = self.failure or f"{self.plan.stages[stage]}: {cause}"
        pieces = [p for s in self.scheduler.upstream(stage)[::-1] for p in self._batches[s].pieces]
        for piece in pieces + (self._batcher.pieces if self._batcher else []):
            self._fail_request(piece.request, stage, _failed(cause))

    def close(self) -> None:
        """Once the workers are gone, and it is not `copying`."""
        for slot in self.slots:
            slot.close()

    def _launch_batches(self, batcher: Batcher, now: float, hurry: bool) -> float:
        while self.scheduler.has_room:
            hungry = self.scheduler.hungry
            if not (batch := batcher.take(hungry, math.inf if hurry else now)):
                return batcher.deadline if hungry else math.inf
            self._fill(batch)
            self._send_tickets()
        return math.inf

    def _fill(self, batch: Batch) -> None:
        slot = self.scheduler.claim()
        assert slot is not None
        self._dispatcher.copy(
            sum([_weight(array) for piece in batch.pieces for array in piece.inputs]),
            lambda: self.slots[slot].write(self._inputs, batch.join(), keep=()),
            lambda _: self._launch(slot, batch),
            lambda error: self._turn_away(slot, batch, InputError(_TOO_LARGE.format(error))),
        )

    def _launch(self, slot: int, batch: Batch) -> None:
        first = batch.pieces[0]
        if self.failure:
            self._turn_away(slot, batch, PipelineStopped(self.failure))
        elif self._batcher or self._tracker.accept(first.request):
            if not self._batcher:
                first.inputs = first.request.inputs = ()  # the caller's arrays are its own again
            self._batches[slot] = batch
            self.slots[slot].withdrawn = bool(self._batcher and not batch.requests)
            self.scheduler.submit(slot, first.request.lane)
        else:
            self.scheduler.unclaim(slot)

    def _turn_away(self, slot: int, batch: Batch, error: StagelineError) -> None:
        self.scheduler.unclaim(slot)
        if self._batcher:
            self._retry_or_fail(0, batch, _failed(str(error)))
        else:
            self._tracker.refuse(batch.pieces[0].request, error)

    def _send_tickets(self) -> None:
        for replica, slots in self.scheduler.dispatch().items():
            for slot in slots:
                self.slots[slot].started = False
            self._workers[replica].send(slots)

    def _take_out(self, slot: int) -> Batch:
        """A slot has left the lines. It stays ours until we release it."""
        self.slots[slot].away.clear()
        return self._batches.pop(slot)

    def _deliver(self, slot: int, stage: int, batch: Batch) -> None:
        memory, results = self.slots[slot], self.plan.results
        self._dispatcher.copy(
            memory.bytes_of(results),
            lambda: batch.deal(list(map(memory.read, results))),
            partial(self._collect, slot, stage, batch),
            lambda error: self._fail(slot, stage, batch, _failed(_UNDELIVERED.format(error))),
        )

    def _collect(self, slot: int, stage: int, batch: Batch, dealt: list[list[Array]]) -> None:
        self.scheduler.release(slot)
        for piece, outputs in zip(batch.pieces, dealt, strict=True):
            if (request := piece.request).pieces == 1:
                self._answer(request, outputs)
                continue
            request.outputs[piece.index] = outputs
            if len(request.outputs) == request.pieces:
                self._join_pieces(request, stage)

    def _join_pieces(self, request: Request, stage: int) -> None:
        self._dispatcher.copy(
            sum(array.nbytes for array in request.outputs[0]) * request.pieces,
            lambda: join_outputs(request),
            partial(self._answer, request),
            lambda error: self._fail_request(request, stage, _failed(str(error))),
        )

    def _answer(self, request: Request, outputs: list[Array]) -> None:
        self._tracker.answer(request, Result(request.id, self._names, outputs), "ok")

    def _fail_after_crashes(self, slot: int, stage: int, batch: Batch, death: Report) -> None:
        def explain() -> Report:
            inputs = {
                each.name: self.slots[slot].read(i) for i, each in enumerate(self.plan.inputs)
            }
            return _failed(explain_crash(death.error, inputs, self._crash_dir))

        fail = partial(self._fail, slot, stage, batch)
        self._dispatcher.copy(math.inf, explain, fail, lambda _: fail(death))

    def _fail(self, slot: int, stage: int, batch: Batch, report: Report) -> None:
        self.scheduler.release(slot)
        self._retry_or_fail(stage, batch, report)

    def _retry_or_fail(self, stage: int, batch: Batch, report: Report) -> None:
        """A batch of several runs again piece by piece, so that a bad request fails alone."""
        if self._batcher and len(batch.pieces) > 1:
            if not self.failure:
                self._batcher.retry(batch.pieces)
                return
            # The report may quote another's data.
            report = _failed(f"its batch failed, and so has {self.failure}")
        for request in batch.requests:
            self._fail_request(request, stage, report)

    def _fail_request(self, request: Request, stage: int, report: Report) -> None:
        plan = self.plan.stages[stage]
        if report.outcome in ("invalid", "stale"):
            kind = InputError if report.outcome == "invalid" else StateLost
            self._tracker.answer(request, kind(f"{plan}: {report.error}"), "rejected")
            return
        error = StageError(f"{plan}: {report.error}", request.id, plan.name)
        if self._tracker.answer(request, error, "error"):
            self._failures.note(error, report.detail)

    def _withdraw_answered(self) -> None:
        """Once a request has failed or is cancelled, no stage starts on the rest of it."""
        self._errors = self._tracker.errors
        if self._batcher:
            self._batcher.drop_answered()
        for slot in [slot for slot, batch in self._batches.items() if not batch.requests]:
            self.slots[slot].withdrawn = True
            if self.scheduler.cancel(slot):
                self._take_out(slot)


def _create_slots(plan: Plan, depth: int) -> list[Slot]:
    """One for each place in a line, and one for each worker."""
    count = sum(depths(plan.replica_counts, depth, plan.remote)) + len(plan.placements)
    with ExitStack() as stack:
        made = (closing(Slot.create(plan.tensors)) for _ in range(min(count, MAX_SLOTS)))
        slots = list(map(stack.enter_context, made))
        stack.pop_all()
    return slots


def _failed(problem: str) -> Report:
    return Report(0, "failed", error=problem)


def _weight(array: Array) -> int:
    return array.size * _STRING_BYTES if array.dtype.hasobject else array.nbytes
