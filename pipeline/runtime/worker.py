"""The worker process: loads one stage, then runs it on each slot that it gets a ticket for.

python -m stageline.pipeline.runtime.worker PARENT TICKETS RECEIPTS < orders.pickle
"""

import faulthandler
import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cache

from stageline.pipeline.ort import explain
from stageline.pipeline.plan import StagePlan
from stageline.pipeline.runtime.linux import die_with
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import Kept, Layout, Stage, Upcoming
from stageline.pipeline.ticket import MAX_SLOTS, Hello, Orders, Receipt, outcome_of
from stageline.proto.arrays import Array


class Desk:
    """A slot as one stage sees it: the inputs that it may read, and its `Outputs`."""

    def __init__(self, slot: Slot, plan: StagePlan) -> None:
        self.slot = slot
        self._reads, self._writes, self._keep = plan.reads, plan.writes, plan.keep

    def inputs(self) -> list[Array]:
        return list(map(self.slot.read, self._reads))

    def reserve(self, layouts: Sequence[Layout]) -> list[Array]:
        return self.slot.reserve(self._writes, layouts, self._keep)

    def write(self, arrays: Sequence[Array]) -> None:
        self.slot.write(self._writes, arrays, self._keep)


class Inbox:
    """The tickets. A GPU looks one ahead, to upload its inputs while it computes."""

    def __init__(self, link: socket.socket, orders: Orders) -> None:
        self._link = link
        self._desk = cache(lambda i: Desk(Slot(orders.slots[i], orders.tensors), orders.stage))
        self._tickets: deque[int] = deque()
        self._ahead: list[Array] | None = None

    def __iter__(self) -> Iterator[tuple[Desk, list[Array] | None]]:
        """Each ticket's desk, with its inputs if `upcoming` has given them out."""
        while self._tickets or self._receive():
            ahead, self._ahead = self._ahead, None
            yield self._desk(self._tickets.popleft()), ahead

    def upcoming(self) -> list[Array] | None:
        with suppress(BlockingIOError, ConnectionError):
            if self._tickets or self._receive(socket.MSG_DONTWAIT):
                self._ahead = self._desk(self._tickets[0]).inputs()
        return self._ahead

    def _receive(self, flags: int = 0) -> bool:
        self._tickets += self._link.recv(MAX_SLOTS, flags)
        return bool(self._tickets)


def run(stage: Stage, desk: Desk, ahead: list[Array] | None, upcoming: Upcoming) -> Receipt:
    started, desk.slot.started = time.monotonic(), True
    if desk.slot.withdrawn:
        return Receipt(started, 0, 0, "skipped")
    try:
        mode, copy = stage.run(ahead or desk.inputs(), desk, upcoming)
    except Exception as error:  # the request fails alone, and the worker goes on
        return Receipt(started, time.monotonic() - started, 0, outcome_of(error), explain(error))
    return Receipt(started, time.monotonic() - started - copy, copy, mode)


def work(orders: Orders, tickets: socket.socket, link: socket.socket) -> None:
    plan = orders.stage
    try:
        stage = load_stage(plan.part, plan.replicas[orders.replica])
        if orders.trial is not None:
            stage.run(orders.trial, Kept())
    except Exception as error:
        link.sendall(Hello(error=explain(error)).encode())
        return
    inbox = Inbox(tickets, orders)
    with closing(stage):
        link.sendall(Hello.of(stage).encode())
        for desk, ahead in inbox:
            link.sendall(run(stage, desk, ahead, inbox.upcoming).encode())


def main() -> None:
    parent, tickets, link = map(int, sys.argv[1:])
    die_with(parent)
    # A service manager signals every process of a service, but draining needs the workers.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    faulthandler.enable()  # a crash in a driver or a user's function says where it happened
    orders: Orders = pickle.load(sys.stdin.buffer)
    for fd in tickets, link, *orders.slots:
        os.set_inheritable(fd, False)
    with suppress(ConnectionError):  # the engine has hung up
        work(orders, socket.socket(fileno=tickets), socket.socket(fileno=link))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # nothing is left to release, and drivers are known to crash in exit handlers
