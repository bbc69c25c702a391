"""What the workers of one instance share on one machine: the slots, and each other's inboxes."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache

from stageline.pipeline.core.topology import Topology
from stageline.pipeline.worker.linux import write_at_once
from stageline.pipeline.worker.protocol import (
    MAX_SLOTS,
    OWN,
    PARENT,
    Leg,
    Task,
    WorkerInit,
    starts_at_parent,
    ticket_format,
)
from stageline.pipeline.worker.slot import Slot

_AT_ONCE = 32  # tickets; a pipe keeps up to 4,096 bytes apart from those of other writers


class Machine:
    """The slots and inboxes, as their owner has them: the front process, or a `stageline worker`.

    Slots have the same numbers on every machine, and hold the tensors that are needed there.
    """

    def __init__(self, topology: Topology, number: int, slots: int) -> None:
        self.topology = topology
        self.regions = topology.regions(number)
        self.stages = [i for i, node in enumerate(topology.nodes) if node.machine == number]
        self.ticket = ticket_format(topology)
        self.heads = lru_cache(MAX_SLOTS)(self._find_heads)
        self.inboxes: dict[tuple[int, int], tuple[int, int]] = {}  # pipes, by stage and replica
        with ExitStack() as stack:
            self.slots = [stack.enter_context(closing(self.create_slot())) for _ in range(slots)]
            for stage in self.stages:
                for replica in range(topology.nodes[stage].replicas):
                    self.inboxes[stage, replica] = ends = os.pipe()
                    for end in ends:
                        stack.callback(os.close, end)
            self.close = stack.pop_all().close

    def create_slot(self) -> Slot:
        return Slot.create(self.topology.tensors, max(self.regions.values()) + 1)

    def start(self, legs: Iterable[Leg]) -> None:
        """Send the tickets that no worker will hand on."""
        tickets: dict[tuple[int, int], list[bytes]] = {}
        for serial, slot, *_, task, route in legs:
            for worker in self.heads(route):
                ticket = self.ticket.pack(serial, slot, task, PARENT, route)
                tickets.setdefault(worker, []).append(ticket)
        for worker, own in tickets.items():
            self.post(worker, own)

    def ask(self, init: WorkerInit, task: Task) -> None:
        """Give a worker a task that is no request's."""
        self.post(
            (init.stage, init.replica), [self.ticket.pack(init.birth, OWN, task, PARENT, b"")]
        )

    def post(self, worker: tuple[int, int], tickets: Sequence[bytes]) -> None:
        for first in range(0, len(tickets), _AT_ONCE):
            write_at_once(self.inboxes[worker][1], b"".join(tickets[first : first + _AT_ONCE]))

    def _find_heads(self, route: bytes) -> list[tuple[int, int]]:
        """The workers here that wait for a ticket from us."""
        on_route = (stage for stage in self.stages if route[stage])
        return [(s, route[s] - 1) for s in on_route if starts_at_parent(self.topology, s, route)]
