"""A worker on another machine: two threads here that carry its slots over a link and back.

    tickets --sender--> link.send ... link.receive --receiver--> reports

To its parent it is a worker like any other. A broken link is its death.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from stageline.common.errors import ConfigError
from stageline.pipeline.core.ort import explain
from stageline.pipeline.remote import transport
from stageline.pipeline.remote.link import Away, Reply
from stageline.pipeline.worker.handle import WorkerHandle, one_way
from stageline.pipeline.worker.protocol import TICKET, Report, Task, WorkerInit
from stageline.pipeline.worker.slot import Slot
from stageline.proto.messages import MAX_TENSOR_BYTES


class RemoteWorker(WorkerHandle):
    """The near end of a link. `stay` marks the outputs that no stage here reads.

    Those do come back in the last of `slots`, which is the worker's own.
    """

    def __init__(self, init: WorkerInit, slots: Sequence[Slot], stay: Sequence[bool]) -> None:
        self._init, self._slots, self._stay = init, slots, stay
        site = init.placement.device.site
        assert site
        self._link = transport(site).connect(site, init.part, init.placement, probe=False)
        self._under_way: deque[tuple[Slot, float, str]] = deque()  # with the time, and any problem
        self._last_reply = 0.0
        with ExitStack() as stack:
            tickets, self._inbox = map(stack.enter_context, one_way())
            reports, self._outbox = map(stack.enter_context, one_way())
            super().__init__(tickets, reports)
            self._watcher.start()
            stack.pop_all()

    def _live(self) -> Report:
        sender = threading.Thread(target=self._send_all, name="stageline-sender", daemon=True)
        try:
            sender.start()
            self._outbox.sendall(self._link.open().encode())
            while True:
                self._outbox.sendall(self._deliver(self._link.receive()).encode())
        except Exception as error:
            away = isinstance(error, OSError) and type(error.__cause__) is not ConfigError
            return Report(0, "unavailable" if away else "failed", error=explain(error))
        finally:
            with suppress(OSError):
                self._inbox.shutdown(socket.SHUT_RD)
            if sender.is_alive():
                sender.join()
            self._inbox.close()
            self._outbox.close()

    def _abort(self) -> None:
        self._link.close()

    def _send_all(self) -> None:
        try:
            with suppress(ConnectionError):
                while ticket := self._inbox.recv(TICKET.size, socket.MSG_WAITALL):
                    _, slot, task = TICKET.unpack(ticket)
                    self._send(self._slots[slot], Task(task))
        finally:
            self._link.close()

    def _send(self, slot: Slot, task: Task) -> None:
        slot.started, problem = True, ""
        inputs = [slot.away.get(tensor) or slot.read(tensor) for tensor in self._init.reads]
        if sum(getattr(each, "nbytes", 0) for each in inputs) > MAX_TENSOR_BYTES:
            problem = f"its inputs are over the {MAX_TENSOR_BYTES:,} bytes that a link takes"
        self._under_way.append((slot, time.monotonic(), problem))
        if slot.withdrawn or problem:
            self._link.send(Task.SKIP, [])
        else:
            self._link.send(task, inputs, () if slot is self._slots[-1] else self._stay)

    def _deliver(self, reply: Reply) -> Report:
        """The part of the way there and back that no other request hid counts as copying."""
        report, outputs = reply
        slot, sent, problem = self._under_way.popleft()
        if outputs:
            tensors = dict(zip(self._init.writes, outputs, strict=True))
            slot.away |= {t: each for t, each in tensors.items() if isinstance(each, Away)}
            here = {t: each for t, each in tensors.items() if t not in slot.away}
            try:
                slot.write(list(here), list(here.values()), self._init.keep)
            except MemoryError as error:
                problem = str(error)
        if problem:
            report = Report(report.serial, "failed", error=problem)
        began, self._last_reply = max(sent, self._last_reply), time.monotonic()
        copy = max(report.copy, self._last_reply - began - report.compute)
        return report._replace(
            started=max(sent, self._last_reply - report.compute - copy), copy=copy
        )
