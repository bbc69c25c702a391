"""The worker process: loads one stage, then runs it on each slot that it gets a ticket for.

python -m stageline.pipeline.worker.main PARENT < init.pickle
"""

import faulthandler
import json
import logging
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache, partial

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError
from stageline.pipeline.core.ort import explain
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import Stage, TensorLayout
from stageline.pipeline.stages.step import StateLost
from stageline.pipeline.worker.inbox import Inbox
from stageline.pipeline.worker.linux import die_with
from stageline.pipeline.worker.protocol import (
    OWN,
    PASSED,
    Descriptors,
    Failure,
    Ready,
    Report,
    Task,
    WorkerInit,
    ticket_format,
)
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

    def __init__(self, init: WorkerInit, fds: Descriptors, stage: Stage) -> None:
        self._init, self._fds, self._stage = init, fds, stage
        self._inbox = Inbox(fds.inbox, init)
        self._outputs = cache(partial(SlotOutputs, init, fds))
        self._ahead: list[Array] | None = None  # the next ticket's inputs, once they are given out
        self._pack, self._note = ticket_format(init.topology).pack, self._outputs(OWN).slot.note
        self._onward = init.topology.hands_to[init.stage]

    def serve_one(self, reports: socket.socket) -> bool:
        """Wait for a ticket, answer it and hand it on. Returns False if it is told to exit."""
        serial, slot, task, _, route = self._inbox.take()
        if task == Task.EXIT:
            return False
        ticket = self._pack(serial, slot, task, self._init.stage, route)
        self._note[: len(ticket)] = ticket
        report = self._do(serial, slot, task)
        reports.sendall(report.encode())
        for each in self._onward if report.outcome in PASSED else ():
            if route[each]:
                os.write(self._fds.onward[each, route[each] - 1], ticket)
        return True

    def _do(self, serial: int, slot: int, task: int) -> Report:
        started, ahead, self._ahead = time.monotonic(), self._ahead, None
        try:
            outputs = self._outputs(slot)
            if task == Task.TIME:
                kernels = json.dumps(self._stage.time_nodes(outputs.inputs()))
                return Report(serial, "done", started, detail=kernels, slot=slot)
            if outputs.slot.withdrawn:
                return Report(serial, "done", started, slot=slot)
            mode, copy, held = self._stage.run(ahead or outputs.inputs(), outputs, self._upcoming)
        except Exception as error:  # the request fails alone, and the worker goes on
            return _failure(serial, error, started)._replace(slot=slot)
        compute = time.monotonic() - started - copy
        return Report(serial, mode, started, compute, copy, "", "", held, slot)

    def _upcoming(self) -> list[Array] | None:
        if ticket := self._inbox.peek():
            _, slot, task, _, _ = ticket
            self._ahead = self._outputs(slot).inputs() if task == Task.RUN else None
        return self._ahead


def _failure(serial: int, error: Exception, started: float) -> Report:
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


def _work(init: WorkerInit, fds: Descriptors, reports: socket.socket) -> None:
    started = time.monotonic()
    try:
        stage = load_stage(init.part, init.placement)
    except Exception as error:
        reports.sendall(_failure(0, error, started).encode())
        return
    with closing(stage):
        worker = Worker(init, fds, stage)
        reports.sendall(Report(0, "done", detail=json.dumps(Ready.of(stage))).encode())
        while worker.serve_one(reports):
            pass


def _outlast(number: signal.Signals) -> None:
    """Ignore a signal in this process alone. What a stage starts would inherit SIG_IGN."""
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=lambda: signal.signal(number, signal.SIG_DFL))


def main() -> None:
    die_with(int(sys.argv[1]))
    # A service manager signals every process of a service, but draining needs the workers.
    _outlast(signal.SIGTERM)
    _outlast(signal.SIGINT)
    logging.basicConfig(format="%(message)s")
    faulthandler.enable()  # a crash in a driver or a user's function says where it happened
    init, fds = pickle.load(sys.stdin.buffer)
    for fd in fds.every:
        os.set_inheritable(fd, False)
    with suppress(ConnectionError):  # the parent has hung up
        _work(init, fds, socket.socket(fileno=fds.reports))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # nothing is left to release, and drivers are known to crash in exit handlers
