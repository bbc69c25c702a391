"""A worker in a Ray actor: two threads here that carry its slots there and back.

    tickets --sender--> link.send ... link.receive --receiver--> reports

To its parent it is a worker like any other, but that it hands no ticket on.
"""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stageline.common.arrays import Array
from stageline.pipeline.remote.cluster import ActorLink, Away, Reply
from stageline.pipeline.remote.link import as_death
from stageline.pipeline.worker.handle import WorkerHandle, one_way
from stageline.pipeline.worker.inbox import Inbox
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.protocol import OWN, Report, Task, WorkerInit


class ActorWorker(WorkerHandle):
    """The near end of an `ActorLink`. Outputs that only actors read stay in the cluster."""

    def __init__(self, init: WorkerInit, machine: Machine, probe: bool) -> None:
        """A `probe` is there for a moment, beside a pipeline that may hold all resources."""
        self._init, self._machine, self._node = init, machine, init.topology.nodes[init.stage]
        readers = (node for node in init.topology.nodes if not node.on_ray)
        needed = set(init.topology.results).union(*(node.reads for node in readers))
        self._stay = [tensor not in needed for tensor in self._node.writes]
        self._link = ActorLink(init.part, init.placement, probe)
        self._under_way: deque[tuple[int, int]] = deque()  # serials and slots
        self._outputs: Sequence[Any] = ()
        self._telling = threading.Lock()
        reports, self._outbox = one_way()
        super().__init__(reports)
        self._watcher.start()

    def try_out(self, inputs: Sequence[Array], task: Task = Task.RUN) -> None:
        self._under_way.append((self._init.birth, OWN))
        self._link.send(task, inputs)

    def outputs(self) -> list[Array]:
        return list(self._outputs)

    def clear(self) -> None:
        self._outputs = ()

    def _live(self) -> Report:
        sender = threading.Thread(target=self._send_all, name="stageline-sender", daemon=True)
        try:
            sender.start()
            self._tell(self._link.open())
            while True:
                self._tell(self._deliver(self._link.receive()))
        except Exception as error:
            return as_death(error)
        finally:
            if sender.is_alive():
                self._machine.ask(self._init, Task.EXIT)
                sender.join()
            self._outbox.close()

    def _abort(self) -> None:
        self._link.close()

    def _send_all(self) -> None:
        inbox = Inbox(self._machine.inboxes[self._init.stage, self._init.replica][0], self._init)
        try:
            for serial, number, task, _, _ in iter(inbox.take, None):
                if task == Task.EXIT:
                    return
                if (slot := self._machine.slots[number]).withdrawn:
                    self._tell(Report(serial, "done", slot=number))
                    continue
                inputs = [slot.away.get(tensor) or slot.read(tensor) for tensor in self._node.reads]
                self._under_way.append((serial, number))
                self._link.send(Task.RUN, inputs, self._stay)
        finally:
            self._link.close()

    def _deliver(self, reply: Reply) -> Report:
        report, outputs = reply
        serial, number = self._under_way.popleft()
        if number == OWN:
            self._outputs = outputs
        elif outputs:
            slot, stage = self._machine.slots[number], self._init.stage
            tensors = dict(zip(self._node.writes, outputs, strict=True))
            slot.away |= {t: each for t, each in tensors.items() if isinstance(each, Away)}
            here = {t: each for t, each in tensors.items() if t not in slot.away}
            keep, region = self._init.topology.keeps[stage], self._machine.regions[stage]
            try:
                slot.write(list(here), list(here.values()), keep, region)
            except MemoryError as error:
                report = Report(0, "failed", error=str(error))
        return report._replace(serial=serial, slot=number)

    def _tell(self, report: Report) -> None:
        with self._telling, suppress(ConnectionError):
            self._outbox.sendall(report.encode())
