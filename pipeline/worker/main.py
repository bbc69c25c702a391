"""The worker process: loads one stage, then runs it on each slot that it gets a ticket for.

python -m stageline.pipeline.worker.main PARENT TICKETS REPORTS < init.pickle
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
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, partial

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError
from stageline.pipeline.core.ort import explain
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import Stage, TensorLayout
from stageline.pipeline.stages.step import StateLost
from stageline.pipeline.worker.linux import die_with
from stageline.pipeline.worker.protocol import (
    MAX_SLOTS,
    TICKET,
    Failure,
    Ready,
    Report,
    Task,
    WorkerInit,
)
from stageline.pipeline.worker.slot import Slot

_FRAMES = 20  # of a traceback, the innermost


class SlotOutputs:
    """A slot as one stage sees it: its `Outputs`, and the inputs that it may read."""

    def __init__(self, init: WorkerInit, number: int) -> None:
        self.slot = Slot(init.slots[number], init.tensors)
        self._reads, self._writes, self._keep = init.reads, init.writes, init.keep

    def inputs(self) -> list[Array]:
        return list(map(self.slot.read, self._reads))

    def reserve(self, layouts: Sequence[TensorLayout]) -> list[Array]:
        return self.slot.reserve(self._writes, layouts, self._keep)

    def write(self, arrays: Sequence[Array]) -> None:
        self.slot.write(self._writes, arrays, self._keep)


class Worker:
    """A loaded stage and its tickets. A GPU looks one ahead, to upload while it computes."""

    def __init__(self, init: WorkerInit, stage: Stage, link: socket.socket) -> None:
        self._stage, self._link = stage, link
        self._outputs = cache(partial(SlotOutputs, init))
        self._tickets: deque[tuple[int, int, int]] = deque()
        self._ahead: list[Array] | None = None  # the next ticket's inputs, once they are given out

    def reports(self) -> Iterator[Report]:
        yield Report(0, "done", detail=json.dumps(Ready.of(self._stage)))
        while self._tickets or self._receive():
            serial, slot, task = self._tickets.popleft()
            started, ahead, self._ahead = time.monotonic(), self._ahead, None
            try:
                report = self._do(serial, task, self._outputs(slot), ahead, started)
            except Exception as error:  # the request fails alone, and the worker goes on
                report = _failure(serial, error, started)
            yield report

    def _do(
        self,
        serial: int,
        task: int,
        outputs: SlotOutputs,
        ahead: list[Array] | None,
        started: float,
    ) -> Report:
        outputs.slot.started = True
        if task == Task.RUN and not outputs.slot.withdrawn:
            mode, copy, held = self._stage.run(ahead or outputs.inputs(), outputs, self._upcoming)
            compute = time.monotonic() - started - copy
            return Report(serial, mode, started, compute, copy, "", "", held)
        kernels = json.dumps(self._stage.time_nodes(outputs.inputs())) if task == Task.TIME else ""
        return Report(serial, "done", started, detail=kernels)

    def _upcoming(self) -> list[Array] | None:
        with suppress(BlockingIOError, ConnectionError):
            if self._tickets or self._receive(socket.MSG_DONTWAIT):
                _, slot, task = self._tickets[0]
                self._ahead = self._outputs(slot).inputs() if task == Task.RUN else None
        return self._ahead

    def _receive(self, flags: int = 0) -> bool:
        self._tickets += TICKET.iter_unpack(self._link.recv(MAX_SLOTS * TICKET.size, flags))
        return bool(self._tickets)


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


def _work(init: WorkerInit, tickets: socket.socket, reports: socket.socket) -> None:
    started = time.monotonic()
    try:
        stage = load_stage(init.part, init.placement)
    except Exception as error:
        reports.sendall(_failure(0, error, started).encode())
        return
    with closing(stage):
        for report in Worker(init, stage, tickets).reports():
            reports.sendall(report.encode())


def _outlast(number: signal.Signals) -> None:
    """Ignore a signal in this process alone. What a stage starts would inherit SIG_IGN."""
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=lambda: signal.signal(number, signal.SIG_DFL))


def main() -> None:
    parent, tickets, reports = map(int, sys.argv[1:])
    die_with(parent)
    # A service manager signals every process of a service, but draining needs the workers.
    _outlast(signal.SIGTERM)
    _outlast(signal.SIGINT)
    logging.basicConfig(format="%(message)s")
    faulthandler.enable()  # a crash in a driver or a user's function says where it happened
    init: WorkerInit = pickle.load(sys.stdin.buffer)
    for fd in tickets, reports, *init.slots:
        os.set_inheritable(fd, False)
    with suppress(ConnectionError):  # the parent has hung up
        _work(init, socket.socket(fileno=tickets), socket.socket(fileno=reports))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # nothing is left to release, and drivers are known to crash in exit handlers
