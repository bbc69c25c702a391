"""A worker whose stage has `batching`: it joins the rows of the requests that it has tickets for.

    tickets --> _accept --> batcher --> _run --> each request's rows, in its slot --> _finish

Each request keeps its own slot, ticket and report, so nothing else in a pipeline knows of this.
"""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core.batcher import Batch, Batcher
from stageline.pipeline.core.batching import Batching
from stageline.pipeline.stages.stage import MODES, ArrayOutputs, Stage
from stageline.pipeline.stages.stateful import StatefulStage
from stageline.pipeline.stages.step import Action, Step
from stageline.pipeline.worker.protocol import (
    OWN,
    Descriptors,
    Joined,
    Report,
    Task,
    Ticket,
    WorkerInit,
)
from stageline.pipeline.worker.reporter import Reporter
from stageline.pipeline.worker.worker import Worker, failure

_NOBODY: Ticket = 0, OWN, Task.RUN, 0, b""  # noted in a batch of several: no one is to blame


@dataclass(eq=False, slots=True)
class _Job:
    """A request in the batcher. Its inputs are views of its slot."""

    ticket: Ticket
    inputs: Sequence[Array]
    step: Step | None  # with `state`
    arrived: float = field(default_factory=time.monotonic)
    pieces: int = 1
    outputs: dict[int, Sequence[Array]] = field(default_factory=dict)
    answer: Report | None = None
    compute: float = 0.0


class BatchingWorker(Worker):
    """A `Worker` with a batcher. It runs requests one by one until it has been given its rules."""

    def __init__(self, init: WorkerInit, fds: Descriptors, stage: Stage, reports: Reporter) -> None:
        super().__init__(init, fds, stage, reports)
        self._holder = stage if isinstance(stage, StatefulStage) else None
        self._model = self._holder.model if self._holder else stage
        self._batcher: Batcher[_Job] | None = None
        self._jobs: dict[int, _Job] = {}  # by slot
        self._runs: list[Joined] = []  # that no report has told of yet
        self._timeout = math.inf  # for the next wait for tickets

    def serve_one(self) -> bool:
        """Take all tickets that have come, and run the next batch if one is due."""
        for ticket in self._inbox.take_all(self._timeout):
            if ticket[2] == Task.EXIT:
                return False
            self._accept(ticket)
        self._timeout = 0 if self._run_next(time.monotonic()) else self._next_timeout()
        return True

    def _next_timeout(self) -> float:
        """It looks now and then whether a request that waits has been cancelled."""
        if not (self._batcher and self._jobs):
            return math.inf
        return min(self._batcher.deadline - time.monotonic(), 0.1)

    def _accept(self, ticket: Ticket) -> None:
        serial, slot, task, _, _ = ticket
        try:
            if task == Task.BATCH:
                self._set_rules(ticket)
            elif self._batcher and slot != OWN and (job := self._open(ticket)):
                self._batcher.add(job, serial if task == Task.ALONE else None)
                self._jobs[slot] = job
            else:
                self._answer(ticket, self._note(ticket), self._do(ticket))
        except ConnectionError:
            raise
        except Exception as error:  # the request fails alone
            self._reply(ticket, failure(serial, error, time.monotonic())._replace(slot=slot))

    def _set_rules(self, ticket: Ticket) -> None:
        first = self._init.topology.nodes[self._init.stage].reads[0]
        rules = Batching.decode(self._outputs(OWN).slot.read(first))
        self._batcher = self._batcher or Batcher(rules, math.inf)
        self._batcher.rules = rules
        self._reply(ticket, Report(ticket[0], "done"))

    def _open(self, ticket: Ticket) -> _Job | None:
        """None for what is not to be computed."""
        if (slot := self._outputs(ticket[1])).slot.withdrawn:
            return None
        inputs = slot.inputs()
        if not self._holder:
            return _Job(ticket, inputs, None)
        step = Step.decode(inputs[0])
        # The steps of one place keep their order, though one of them may be unwanted by now.
        places = (job.step.rows[0].place for job in self._jobs.values() if job.step)
        if step.rows[0].place in places:
            while self._run_next(math.inf):
                pass
        if step.action is Action.FREE:
            return None
        return _Job(ticket, self._holder.before(step, inputs[1:]), step)

    def _run_next(self, now: float) -> bool:
        """Returns whether a batch was due."""
        if not self._batcher:
            return False
        if gone := [job for slot, job in self._jobs.items() if self._outputs(slot).slot.withdrawn]:
            for job in gone:
                self._finish(job, Report(0, "done", now))
            self._batcher.drop_answered()
        if not (batch := self._batcher.take(hungry=True, now=now)):
            return False
        waiting = len(self._jobs)
        self._compute(self._batcher, batch)
        if self._runs or len(self._jobs) == waiting:  # or many micro-batches would look like a hang
            slot = next((job.ticket[1] for job in batch.requests), OWN)
            working = Report(self._init.birth, "working", time.monotonic(), slot=slot)
            self._reports.send(self._with_runs(working))
        return True

    def _compute(self, batcher: Batcher[_Job], batch: Batch[_Job]) -> None:
        first = batch.pieces[0].request
        self._note(first.ticket if len(batch.pieces) == 1 else _NOBODY)
        if batch.is_plain and first.pieces == 1:
            self._run_in_place(first, batch.extent.rows)
            return
        started = time.monotonic()
        try:
            dealt = self._run(batch, started)
        except Exception as error:
            if batch.is_plain:
                self._finish(first, failure(0, error, started))
                batcher.drop_answered()
            else:  # each runs again by itself, so that a bad one fails alone
                batcher.retry(batch.pieces)
            return
        for piece, outputs in zip(batch.pieces, dealt, strict=True):
            self._collect(piece.request, piece.index, outputs, batch)

    def _run_in_place(self, job: _Job, rows: int) -> None:
        report = self._do(job.ticket)
        if report.outcome in MODES:
            self._runs.append(Joined(report.outcome, *report[2:5], rows, 1))
            report = report._replace(outcome="joined")
        self._finish(job, report)

    def _run(self, batch: Batch[_Job], started: float) -> list[Sequence[Array]]:
        kept = ArrayOutputs()
        mode, copy, _ = self._model.run([np.asarray(a, order="C") for a in batch.join()], kept)
        dealt = batch.deal(kept.arrays, range(len(kept.arrays)))
        compute = time.monotonic() - started - copy
        assert mode != "freed"
        rows = sum(piece.extent.rows for piece in batch.pieces)
        self._runs.append(Joined(mode, started, compute, copy, rows, len(batch.pieces)))
        for job in {piece.request for piece in batch.pieces}:
            job.compute += compute
        return dealt

    def _collect(self, job: _Job, index: int, outputs: Sequence[Array], batch: Batch[_Job]) -> None:
        """A stage may use its outputs' memory again, so those that have to wait are copied."""
        if job.pieces > 1:
            job.outputs[index] = [array.copy() for array in outputs]
            if len(job.outputs) < job.pieces:
                return
        slot, held, began = self._outputs(job.ticket[1]), 0, time.monotonic()
        try:
            if job.pieces > 1:
                outputs = batch.rejoin(job, range(len(outputs)))
            if self._holder and job.step:
                held = self._holder.after(job.step, outputs, slot)
            else:
                slot.write(outputs)
            copy = time.monotonic() - began
            report = Report(0, "joined", began - job.compute, job.compute, copy, held=held)
        except Exception as error:
            report = failure(0, error, began)
        self._finish(job, report)

    def _finish(self, job: _Job, report: Report) -> None:
        serial, slot, *_ = job.ticket
        job.answer = report = report._replace(serial=serial, slot=slot)
        del self._jobs[slot]
        self._reply(job.ticket, self._with_runs(report) if report.outcome == "joined" else report)

    def _with_runs(self, report: Report) -> Report:
        runs, self._runs = self._runs, []
        return report._replace(detail=json.dumps(runs)) if runs else report

    def _reply(self, ticket: Ticket, report: Report) -> None:
        self._answer(ticket, self._note(ticket), report)
