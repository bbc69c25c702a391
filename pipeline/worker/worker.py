"""A loaded stage at work: it runs on each slot that it gets a ticket for."""

import json
import os
import time
import traceback
from collections.abc import Sequence
from functools import cache, partial

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError
from stageline.pipeline.core.ort import explain
from stageline.pipeline.stages.stage import Stage, TensorLayout, Upcoming
from stageline.pipeline.stages.step import StateLost
from stageline.pipeline.worker.inbox import Inbox
from stageline.pipeline.worker.protocol import (
    OWN,
    PASSED,
    Descriptors,
    Failure,
    Ready,
    Report,
    Task,
    Ticket,
    WorkerInit,
    ticket_format,
)
from stageline.pipeline.worker.reporter import Reporter
from stageline.pipeline.worker.slot import Slot

_FRAMES = 20  # of a traceback, the innermost


class SlotOutputs:
    """A slot as one stage sees it: its `Outputs`, and the inputs that it may read."""

    def __init__(self, init: WorkerInit, fds: Descriptors, number: int) -> None:
        topology, node = init.topology, init.topology.nodes[init.stage]
        regions = topology.regions(node.machine)
        fd = fds.slots[-1 if number == OWN else number]
        self.slot = Slot(fd, topology.tensors, max(regions.values()) + 1)
        self._reads, self._writes = node.reads, node.writes
        self._keep, self._region = topology.keeps[init.stage], regions[init.stage]

    def inputs(self) -> list[Array]:
        return list(map(self.slot.read, self._reads))

    def reserve(self, layouts: Sequence[TensorLayout]) -> list[Array]:
        return self.slot.reserve(self._writes, layouts, self._keep, self._region)

    def write(self, arrays: Sequence[Array]) -> None:
        self.slot.write(self._writes, arrays, self._keep, self._region)


class Worker:
    """A loaded stage and its tickets. A GPU looks one ahead, to upload while it computes."""

    def __init__(self, init: WorkerInit, fds: Descriptors, stage: Stage, reports: Reporter) -> None:
        self._init, self._fds, self._stage, self._reports = init, fds, stage, reports
        self._inbox = Inbox(fds.inbox, init)
        self._outputs = cache(partial(SlotOutputs, init, fds))
        self._ahead: list[Array] | None = None  # the next ticket's inputs, once they are given out
        self._pack, self._notes = ticket_format(init.topology).pack, self._outputs(OWN).slot.note
        self._onward = init.topology.hands_to[init.stage]

    def serve_one(self) -> bool:
        """Wait for a ticket, answer it and hand it on. Returns False if it is told to exit."""
        if (ticket := self._inbox.take())[2] == Task.EXIT:
            return False
        self._answer(ticket, self._note(ticket), self._do(ticket, self._upcoming))
        return True

    def _note(self, ticket: Ticket) -> bytes:
        """After a death, this tells the parent whom to blame, or what is yet to be handed on.

        Returns the ticket for the next workers.
        """
        serial, slot, task, _, route = ticket
        onward = self._pack(serial, slot, task, self._init.stage, route)
        self._notes[: len(onward)] = onward
        return onward

    def _answer(self, ticket: Ticket, onward: bytes, report: Report) -> None:
        route = ticket[4]
        self._reports.send(report)
        for each in self._onward if report.outcome in PASSED else ():
            if route[each]:
                os.write(self._fds.onward[each, route[each] - 1], onward)

    def _do(self, ticket: Ticket, upcoming: Upcoming | None = None) -> Report:
        serial, slot, task, _, _ = ticket
        started, ahead, self._ahead = time.monotonic(), self._ahead, None
        try:
            outputs = self._outputs(slot)
            if task == Task.TIME:
                kernels = json.dumps(self._stage.time_nodes(outputs.inputs()))
                return Report(serial, "done", started, detail=kernels, slot=slot)
            if task == Task.DESCRIBE:
                return Report(serial, "done", detail=json.dumps(Ready.of(self._stage)))
            if outputs.slot.withdrawn:
                return Report(serial, "done", started, slot=slot)
            mode, copy, held = self._stage.run(ahead or outputs.inputs(), outputs, upcoming)
        except Exception as error:  # the request fails alone, and the worker goes on
            return failure(serial, error, started)._replace(slot=slot)
        compute = time.monotonic() - started - copy
        return Report(serial, mode, started, compute, copy, "", "", held, slot)

    def _upcoming(self) -> list[Array] | None:
        if ticket := self._inbox.peek():
            _, slot, task, _, _ = ticket
            self._ahead = self._outputs(slot).inputs() if task in (Task.RUN, Task.ALONE) else None
        return self._ahead


def failure(serial: int, error: Exception, started: float) -> Report:
    outcome: Failure = "failed"
    if isinstance(error, InputError):
        outcome = "invalid"
    elif isinstance(error, StateLost):
        outcome = "stale"
    elif isinstance(error, ConfigError):
        outcome = "unsupported"
    elif isinstance(error, OSError | MemoryError):
        outcome = "unavailable"
    frames = traceback.format_tb((error.__cause__ or error).__traceback__, -_FRAMES)
    seconds = time.monotonic() - started
    return Report(serial, outcome, started, seconds, 0, explain(error), "".join(frames))
