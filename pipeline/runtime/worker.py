"""The worker process: loads one stage, then runs it on each slot that it gets a ticket for.

python -m stageline.pipeline.runtime.worker PARENT SOCKET < orders.pickle
"""

import faulthandler
import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache

from stageline.pipeline.ort import explain
from stageline.pipeline.plan import StagePlan
from stageline.pipeline.runtime.linux import die_with
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.runtime.ticket import TICKET, Hello, Orders, Receipt, outcome_of
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import Kept, Layout, Stage
from stageline.proto.arrays import Array


class SlotOutputs:
    """The part of a slot that a stage may write."""

    def __init__(self, slot: Slot, plan: StagePlan) -> None:
        self._slot = slot
        self._tensors = plan.writes
        self._keep = plan.keep

    def reserve(self, layouts: Sequence[Layout]) -> list[Array]:
        return self._slot.reserve(self._tensors, layouts, self._keep)

    def write(self, arrays: Sequence[Array]) -> None:
        self._slot.write(self._tensors, arrays, self._keep)


class Inbox:
    """The inputs of the tickets. A GPU looks one ticket ahead, to upload while it computes."""

    def __init__(self, link: socket.socket, plan: StagePlan, slot: Callable[[int], Slot]) -> None:
        self._link, self._reads, self._slot = link, plan.reads, slot
        self._ahead: tuple[Slot, list[Array]] | None = None

    def inputs(self, slot: Slot) -> list[Array]:
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] is slot:
            return ahead[1]
        return [slot.read(tensor) for tensor in self._reads]

    def upcoming(self) -> list[Array] | None:
        try:
            ticket = self._link.recv(TICKET.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            return None
        if ticket:
            slot = self._slot(*TICKET.unpack(ticket))
            self._ahead = slot, self.inputs(slot)
        return self._ahead[1] if self._ahead else None


def run(stage: Stage, plan: StagePlan, slot: Slot, inbox: Inbox) -> Receipt:
    started, slot.started = time.monotonic(), True
    try:
        inputs = inbox.inputs(slot)  # in any case, so that none are left over for the next ticket
        if slot.withdrawn:
            return Receipt(started, 0, 0, "skipped")
        mode, copy = stage.run(inputs, SlotOutputs(slot, plan), inbox.upcoming)
    except Exception as error:  # the request fails alone, and the worker goes on
        return Receipt(started, time.monotonic() - started, 0, outcome_of(error), explain(error))
    return Receipt(started, time.monotonic() - started - copy, copy, mode)


def work(orders: Orders, link: socket.socket) -> None:
    plan = orders.stage
    try:
        stage = load_stage(plan.part, plan.replicas[orders.replica])
        if orders.trial is not None:
            stage.run(orders.trial, Kept())
    except Exception as error:
        link.send(Hello(error=explain(error)).encode())
        return

    @cache
    def slot(number: int) -> Slot:
        return Slot(orders.slots[number], orders.tensors)

    inbox = Inbox(link, plan, slot)
    with closing(stage):
        link.send(Hello.of(stage).encode())
        while ticket := link.recv(TICKET.size):
            link.send(run(stage, plan, slot(*TICKET.unpack(ticket)), inbox).encode())


def main() -> None:
    parent, link = map(int, sys.argv[1:])
    die_with(parent)
    # A service manager signals every process of a service, but draining needs the workers.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    faulthandler.enable()  # a crash in a driver or a user's function says where it happened
    orders: Orders = pickle.load(sys.stdin.buffer)
    for fd in link, *orders.slots:
        os.set_inheritable(fd, False)
    with suppress(ConnectionError):  # the engine has hung up
        work(orders, socket.socket(fileno=link))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # nothing is left to release, and drivers are known to crash in exit handlers
