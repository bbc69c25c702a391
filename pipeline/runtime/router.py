"""Takes requests through one Plan's slots and workers, by doing what the scheduler decides."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array, is_absent
from stageline.common.errors import InputError, PipelineStopped, StageError, StagelineError
from stageline.common.result import Result
from stageline.common.waiting import LONGEST_WAIT
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.batcher import Batcher, Piece
from stageline.pipeline.core.batching import Batching
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.core.topology import FEEDBACK, FRONT, Topology
from stageline.pipeline.remote.mesh import Mesh
from stageline.pipeline.runtime.account import WorkerAccount
from stageline.pipeline.runtime.batch import SlotBatch
from stageline.pipeline.runtime.crash import explain_crash
from stageline.pipeline.runtime.dispatcher import Dispatcher
from stageline.pipeline.runtime.failures import FailureLog
from stageline.pipeline.runtime.forecast import Forecast
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.scheduler import Scheduler, slots_for
from stageline.pipeline.runtime.selection import Selection, selector
from stageline.pipeline.runtime.tracker import RequestTracker
from stageline.pipeline.stages.step import StateLost
from stageline.pipeline.worker.protocol import PASSED, Report

_TOO_LARGE = "the request is too large: {}"
_UNDELIVERED = "its result cannot be delivered: {}"
_TRIM_SECONDS = 2.0
_MOST_AT_HAND = 128  # requests in the worker of a stage with `batching`; each has a slot
_STRING_BYTES = 1000  # that can be copied in the time that packing one string takes


class Services(NamedTuple):
    """What an instance has from its engine."""

    config: Config
    dispatcher: Dispatcher
    tracker: RequestTracker
    metrics: Metrics
    failures: FailureLog


class Router:
    """The requests in one instance: its slots, its scheduler and the workers that are attached.

    Its methods need the dispatcher's lock. Events only change its state, and then `advance` acts.

        admit --> (batcher) --> _fill --> _launch --> on_reports ... --> _settle --> _deliver
    """

    def __init__(self, plan: Plan, services: Services) -> None:
        self.plan = plan
        config, self._dispatcher, self._tracker, self._metrics, self._failures = services
        self.failure = ""  # why a stage cannot come back
        at_hand = {
            name: min(max(2, config.queue.depth) * keys.max_size, _MOST_AT_HAND)
            for name, keys in config.stage_batching.items()
        }
        self.topology = topology = Topology.of(plan, at_hand)
        count = slots_for(topology, config.queue.depth)
        self.mesh = Mesh(
            topology,
            plan.hosts,
            count,
            lambda machine: self._dispatcher.call(partial(self._on_disturbance, machine)),
        )
        self.slots = self.mesh.slots
        depth = count if topology.ring else config.queue.depth  # all hosts need its legs early
        pool = "depth" not in config.queue.model_fields_set
        self.scheduler = Scheduler(topology, depth, count, self.mesh.serials, pool)
        self._batcher: Batcher[Request] | None = None
        self._forecast, self._select = Forecast(topology), selector(plan)
        self._crash_dir, self._depth = config.crash_dir, config.queue.depth
        self._inputs = range(len(plan.inputs))
        self._workers: dict[tuple[int, int], WorkerAccount] = {}  # by stage and replica
        self._batches: dict[int, SlotBatch] = {}  # by slot, for those in the scheduler's lines
        self._errors = self._tracker.errors
        self._next_trim = 0.0

    @property
    def has_room(self) -> bool:
        return (self._batcher or self.scheduler).has_room

    @property
    def busy(self) -> bool:
        """Whether a request still wants something of it."""
        pooled = self._batcher and self._batcher.rows
        return bool(self.copying or pooled or any(each.requests for each in self._batches.values()))

    @property
    def copying(self) -> bool:
        """Whether any slot is being filled or read in this process."""
        return len(self.scheduler.free) + len(self._batches) < len(self.slots)

    @property
    def hungry(self) -> bool:
        """Whether a new request would start at once, or be in the next batch that does."""
        batcher, scheduler = self._batcher, self.scheduler
        if batcher and batcher.rows >= batcher.rules.max_size:
            return False
        return scheduler.hungry or scheduler.idle  # parked workers start only for a request

    def is_in_time(self, request: Request, now: float, again: bool = False) -> bool:
        """Whether it could have its result by its deadline.

        Whatever is new and can start at once is tried, since only runs can correct a forecast.
        So is what has waited, if its caller expects it to be quicker than any of late.
        """
        left = max(0, request.deadline - now)
        if left > LONGEST_WAIT or (not again and (not self.busy or self.hungry)):
            return True
        skipped, batcher = self._select(request.wanted).skipped, self._batcher
        if self.hungry:
            return not left < self._forecast.at_best(skipped) <= request.deadline - request.arrived
        more = batcher.rows // batcher.rules.max_size if batcher else 0
        ahead = [self.scheduler.ahead(stage) + more for stage in range(len(self.plan.stages))]
        return self._forecast.behind(ahead, skipped) <= left

    def held(self, stage: int) -> int:
        """The bytes of state in its workers. This needs no lock."""
        return sum(each.held for (its, _), each in self._workers.copy().items() if its == stage)

    def batch_by(self, rules: Batching | None) -> None:
        """Before it admits any request."""
        self._batcher = Batcher(rules, self._depth) if rules else None

    def admit(self, request: Request) -> None:
        if not self._batcher:
            self._fill(SlotBatch([Piece(request, request.inputs, killed=request.killed)]))
        elif self._tracker.accept(request):
            try:
                self._batcher.add(request, request.wanted)
            except InputError as error:
                self._tracker.answer(request, error, "rejected")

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
            self.mesh.trim(self.scheduler.free)
        return min(due, self._next_trim)

    def attach(self, stage: int, replica: int) -> None:
        """Send tickets to its worker from now on."""
        counts, times = self._metrics.stages[stage], self._forecast.stages[stage]
        self._workers[stage, replica] = WorkerAccount(self.topology, stage, replica, counts, times)
        self.scheduler.join(stage, replica)

    def on_reports(self, stage: int, replica: int, reports: Sequence[Report]) -> None:
        worker, finish = self._workers[stage, replica], self.scheduler.finish
        for report in reports:
            serial, outcome, _, compute, copy, error, _, _, slot = report
            if finish(stage, replica, slot, serial, outcome in PASSED, compute + copy):
                worker.book(self._batches[slot], report)
                if outcome == "lost":
                    self._batches[slot].afresh = True
                    self._halt(slot)
                elif error:
                    self._fail_later(slot, stage, report)
            elif outcome == "working":
                worker.book_progress(self._batches.get(slot), report)
        if self.scheduler.landed:
            self._settle()

    def waited(self, stage: int, replica: int, now: float) -> float:
        """For how long a worker has owed a report that it could have worked on."""
        tickets, sources = self.scheduler.tickets(stage, replica), self.topology.sources[stage]
        ready = (
            self._batches[slot].ready_since(serial, sources) for serial, slot in tickets.items()
        )
        return now - max(min(ready, default=now), self._workers[stage, replica].free_since)

    def excuse(self, stage: int, replica: int) -> None:
        """What a worker has waited so far is no sign of a hang."""
        self._workers[stage, replica].free_since = time.monotonic()

    def detach(self, stage: int, replica: int, death: Report, born: float) -> None:
        """A worker is gone. Its requests wait for another, unless one of them is to blame."""
        del self._workers[stage, replica]
        node, tickets = self.topology.nodes[stage], self.scheduler.tickets(stage, replica)
        # Of a worker that went with its link, nobody knows what it was running.
        slot = tickets.get(death.serial if death.outcome == "dead" else min(tickets, default=0))
        # The replicas on another machine go down with it, and we hear of them one at a time.
        if slot is not None and self._batches[slot].blame(stage, born if node.remote else math.inf):
            self._fail_later(slot, stage, death._replace(outcome="dead"))
        for slot in self.scheduler.leave(stage, replica):
            if node.machine != FRONT:  # other hosts may hold tickets that wait for it
                self._halt(slot)
        self._settle()

    def give_up(self, stage: int, cause: str) -> None:
        """Fail the requests that need the stage, and let those past it finish."""
        self.failure = self.failure or f"{self.plan.stages[stage]}: {cause}"
        pieces = [p for s in self.scheduler.upstream(stage)[::-1] for p in self._batches[s].pieces]
        for piece in pieces + (self._batcher.pieces if self._batcher else []):
            self._fail_request(piece.request, stage, _failed(cause))

    def evacuate(self) -> list[Request]:
        """Give up the requests that still want an answer. Each has its inputs again."""
        pieces = self._batcher.pieces if self._batcher else []
        for slot, batch in self._batches.items():
            pieces += batch.pieces
            for request in () if self._batcher else batch.requests:
                request.inputs = [self.slots[slot].read(i).copy() for i in self._inputs]
        requests = {piece.request for piece in pieces if piece.request.answer is None}
        for piece in pieces:
            piece.request = Request((), lambda _: None, answer=PipelineStopped())
        self._withdraw_answered()
        return list(requests)

    def close(self) -> None:
        """Once the workers are gone, and it is not `copying`."""
        self.mesh.close()

    def _launch_batches(self, batcher: Batcher[Request], now: float, hurry: bool) -> float:
        while self.scheduler.has_room:
            hungry = self.scheduler.hungry
            if not (batch := batcher.take(hungry, math.inf if hurry else now)):
                return batcher.deadline if hungry else math.inf
            self._fill(SlotBatch(batch.pieces, batch.rules, batch.extent))
            self._send_tickets()
        return math.inf

    def _fill(self, batch: SlotBatch) -> None:
        slot = self.scheduler.claim()
        assert slot is not None
        self._dispatcher.copy(
            sum([_copy_cost(array) for piece in batch.pieces for array in piece.inputs]),
            lambda: self.slots[slot].write(self._inputs, batch.join(), keep=()),
            lambda _: self._launch(slot, batch),
            lambda error: self._reject(slot, batch, InputError(_TOO_LARGE.format(error))),
        )

    def _launch(self, slot: int, batch: SlotBatch) -> None:
        first = batch.pieces[0]
        if self.failure:
            self._reject(slot, batch, PipelineStopped(self.failure))
        elif self._batcher or self._tracker.accept(first.request):
            if not self._batcher:
                first.inputs = first.request.inputs = ()  # the caller's arrays are its own again
            self._batches[slot] = batch
            self.slots[slot].withdrawn = False
            request, skipped = first.request, self._select(first.request.wanted).skipped
            leader = self._take_leader(request) if request.leader else None
            self.scheduler.submit(slot, request.lane, leader, skipped)
            if self._batcher and not batch.requests:
                self._withdraw(slot)
            if self.scheduler.landed:
                self._settle()
        else:
            self.scheduler.unclaim(slot)

    def _take_leader(self, request: Request) -> int | None:
        leader, request.leader = request.leader, None  # or each would keep all before it alive
        slots = (slot for slot, batch in self._batches.items() if batch.pieces[0].request is leader)
        return next(slots, None)

    def _reject(self, slot: int, batch: SlotBatch, error: StagelineError) -> None:
        self.scheduler.unclaim(slot)
        if self._batcher:
            self._retry_or_fail(0, batch, _failed(str(error)))
        else:
            self._tracker.refuse(batch.pieces[0].request, error)

    def _send_tickets(self) -> None:
        if legs := self.scheduler.dispatch():
            now = time.monotonic()
            self.mesh.start(legs)
            for leg in legs:
                self._batches[leg.slot].granted[leg.serial] = now

    def _on_disturbance(self, machine: int) -> None:
        for slot in self.scheduler.crossing(machine):
            self._halt(slot)
        self._settle()

    def _halt(self, slot: int) -> None:
        """It starts over once no worker has it."""
        self.scheduler.halt(slot)
        self.mesh.recall(slot)

    def _withdraw(self, slot: int) -> None:
        """No stage starts on it any more."""
        if not self.slots[slot].withdrawn:
            self.slots[slot].withdrawn = True
            self.scheduler.cancel(slot)
            self.mesh.recall(slot)

    def _fail_later(self, slot: int, stage: int, report: Report) -> None:
        """It fails once no worker has it."""
        batch = self._batches[slot]
        batch.failure = batch.failure or (stage, report)
        self._withdraw(slot)

    def _settle(self) -> None:
        """Decide on the requests that no worker has or will get."""
        while self.scheduler.landed:
            slot, complete = self.scheduler.landed.pop(0)
            batch, memory = self._batches[slot], self.slots[slot]
            if self.topology.ring:
                self._feed_followers(slot, complete and not batch.failure)
            if not (complete or memory.withdrawn or self.failure):
                if batch.afresh:
                    memory.away.clear()
                self.scheduler.start_over(slot, batch.afresh)
                batch.afresh = False
                continue
            self.scheduler.take_out(slot)
            del self._batches[slot]
            memory.away.clear()
            last = len(self.plan.stages) - 1
            if not (requests := batch.requests):
                self.scheduler.release(slot)
            elif batch.failure:
                self._fail_for(slot, batch, *batch.failure)
            elif complete:
                self._deliver(slot, last, batch, self._select(requests[0].wanted))
            else:
                self._fail(slot, last, batch, _failed(f"it cannot start over: {self.failure}"))

    def _feed_followers(self, leader: int, succeeded: bool) -> None:
        """If it starts over, it comes after them, so they cannot wait for that."""
        now, fed = time.monotonic(), self._inputs[-1]
        for slot, attempt in self.scheduler.unlink(leader).items():
            if not succeeded:
                stale = Report(0, "stale", error="the step before has not finished")
                self._fail_later(slot, 0, stale)
                continue
            result = self.slots[leader].read(self.plan.results[0])
            self.slots[slot].write([fed], [result], keep=range(fed))
            self._batches[slot].pieces[0].request.accepted = now
            if attempt:
                self.mesh.feed(slot, attempt)
            for stage, replica in self._workers:
                if FEEDBACK in self.topology.awaits[stage]:
                    self.excuse(stage, replica)

    def _fail_for(self, slot: int, batch: SlotBatch, stage: int, report: Report) -> None:
        if report.outcome != "dead" or not batch.is_plain:
            self._fail(slot, stage, batch, report)
        elif self.topology.sequences:  # its inputs alone reproduce nothing
            again = _failed(f"{report.error}, for the second time on this step")
            self._fail(slot, stage, batch, again)
        else:
            self._fail_after_crashes(slot, stage, batch, report)

    def _deliver(self, slot: int, stage: int, batch: SlotBatch, wanted: Selection) -> None:
        memory, results = self.slots[slot], wanted.results

        def copy_out() -> list[list[Array]]:
            dealt = batch.deal(list(map(memory.read, results)), wanted.numbers)
            return [list(map(np.ndarray.copy, own)) for own in dealt]

        self._dispatcher.copy(
            memory.bytes_of(results),
            copy_out,
            partial(self._collect, slot, stage, batch),
            lambda error: self._fail(slot, stage, batch, _failed(_UNDELIVERED.format(error))),
        )

    def _collect(self, slot: int, stage: int, batch: SlotBatch, dealt: list[list[Array]]) -> None:
        self.scheduler.release(slot)
        for piece, outputs in zip(batch.pieces, dealt, strict=True):
            if (request := piece.request).pieces == 1:
                self._answer(request, outputs)
                continue
            request.outputs[piece.index] = outputs
            if len(request.outputs) == request.pieces:
                self._join_pieces(request, stage, batch)

    def _join_pieces(self, request: Request, stage: int, last: SlotBatch) -> None:
        self._dispatcher.copy(
            sum(array.nbytes for array in request.outputs[0]) * request.pieces,
            partial(last.rejoin, request, self._select(request.wanted).numbers),
            partial(self._answer, request),
            lambda error: self._fail_request(request, stage, _failed(str(error))),
        )

    def _answer(self, request: Request, outputs: list[Array]) -> None:
        names = self._select(request.wanted).names
        self._tracker.answer(request, Result(request.id, names, outputs), "ok")

    def _fail_after_crashes(self, slot: int, stage: int, batch: SlotBatch, death: Report) -> None:
        def explain() -> Report:
            inputs = {
                each.name: array
                for i, each in enumerate(self.plan.inputs)
                if not is_absent(array := self.slots[slot].read(i))
            }
            return _failed(explain_crash(death.error, inputs, self._crash_dir))

        fail = partial(self._fail, slot, stage, batch)
        self._dispatcher.copy(math.inf, explain, fail, lambda _: fail(death))

    def _fail(self, slot: int, stage: int, batch: SlotBatch, report: Report) -> None:
        self.scheduler.release(slot)
        self._retry_or_fail(stage, batch, report)

    def _retry_or_fail(self, stage: int, batch: SlotBatch, report: Report) -> None:
        """A batch of several runs again piece by piece, so that a bad request fails alone."""
        if self._batcher and not batch.is_plain:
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
            self._withdraw(slot)
        self._settle()


def _failed(problem: str) -> Report:
    return Report(0, "failed", error=problem)


def _copy_cost(array: Array) -> int:
    return array.size * _STRING_BYTES if array.dtype.hasobject else array.nbytes
