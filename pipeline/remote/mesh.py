"""All the machines of one instance, as the front process drives them."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from stageline.pipeline.core.plan import Host, Part, Placement
from stageline.pipeline.core.topology import FRONT, Topology
from stageline.pipeline.worker.handle import WorkerHandle
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.process import WorkerProcess
from stageline.pipeline.worker.protocol import Leg, WorkerInit

if TYPE_CHECKING:
    from stageline.pipeline.remote.hosts import Hosts


class Mesh:
    """This machine and the hosts. gRPC and Ray are imported only for a Plan that needs them."""

    def __init__(
        self,
        topology: Topology,
        hosts: Sequence[Host],
        slots: int,
        disturbed: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`disturbed` gets the number of a host, if tensors to or from it may have been lost."""
        self.serials = itertools.count(1)  # for legs and for births
        self._here, self._topology = Machine(topology, FRONT, slots), topology
        self.slots = self._here.slots
        self._hosts: Hosts | None = None
        if hosts:
            from stageline.pipeline.remote import hosts as remote

            self._hosts = remote.Hosts(self._here, hosts, disturbed)

    def spawn(
        self,
        part: Part,
        placement: Placement,
        stage: int = 0,
        replica: int = 0,
        probe: bool = False,
    ) -> WorkerHandle:
        """Raises OSError. The worker's first report says whether it has loaded."""
        init = WorkerInit(part, placement, self._topology, stage, replica, next(self.serials))
        if (node := self._topology.nodes[stage]).on_ray:
            from stageline.pipeline.remote.actor import ActorWorker

            return ActorWorker(init, self._here, probe)
        if self._hosts and node.machine != FRONT:
            return self._hosts.spawn(init)
        return WorkerProcess(init, self._here)

    def start(self, legs: Sequence[Leg]) -> None:
        self._here.start(legs)
        if self._hosts:
            self._hosts.start(legs)

    def feed(self, slot: int, attempt: int) -> None:
        """In a ring: send the input that the slot's legs have gone without."""
        if self._hosts:
            self._hosts.feed(slot, attempt)

    def recall(self, slot: int) -> None:
        """Have the hosts answer their tickets for it, also those whose inputs will never come."""
        if self._hosts:
            self._hosts.recall(slot)

    def trim(self, free: Sequence[int]) -> None:
        for slot in free:
            self.slots[slot].trim()
        if self._hosts:
            self._hosts.trim(free, next(self.serials))

    def close(self) -> None:
        """Once the workers are gone. It does not wait."""
        if self._hosts:
            self._hosts.close()
        self._here.close()
