"""A worker on another machine: two threads here that carry its slots over a link and back.

    tickets --sender--> link.send ... link.receive --receiver--> receipts

To the engine it is a worker like any other. A broken link is its death.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from stageline.pipeline.links import transport
from stageline.pipeline.links.link import Away, Reply
from stageline.pipeline.ort import explain
from stageline.pipeline.plan import Cluster, Plan
from stageline.pipeline.runtime.member import Member, one_way
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.ticket import Receipt
from stageline.proto.arrays import Array
from stageline.proto.messages import MAX_TENSOR_BYTES


class Courier(Member):
    def __init__(
        self,
        plan: Plan,
        stage: int,
        replica: int,
        slots: Sequence[Slot],
        trial: list[Array] | None,
        warming: Callable[[], bool],
    ) -> None:
        """While `warming`, all outputs come back, for the engine to keep as samples."""
        self._warming = warming
        self._plan, self._slots, self._trial = plan.stages[stage], slots, trial
        site = self._plan.site
        assert site
        self._far = transport(site).connect(site, self._plan.part, self._plan.replicas[replica])
        readers = (each for each in plan.stages if not isinstance(each.site, Cluster))
        needed_here = {*plan.results, *(tensor for each in readers for tensor in each.reads)}
        self._stay = [tensor not in needed_here for tensor in self._plan.writes]
        self._sent: deque[tuple[Slot, float, str]] = deque()  # each with the time, and any problem
        self._last_reply = 0.0
        tickets, self._inbox = one_way()
        link, self._theirs = one_way()
        super().__init__(stage, replica, tickets, link)

    def _live(self) -> str:
        sender = threading.Thread(target=self._send_all, name="stageline-courier", daemon=True)
        sender.start()
        try:
            hello = self._far.open()
            if self._trial is not None:
                self._far.send("run", self._trial)
                self._far.receive().checked()
            self._theirs.sendall(hello.encode())
            while True:
                self._theirs.sendall(self._deliver(self._far.receive()).encode())
        except Exception as error:
            return explain(error)
        finally:
            with suppress(OSError):
                self._inbox.shutdown(socket.SHUT_RD)
            sender.join()
            self._inbox.close()
            self._theirs.close()

    def _abort(self) -> None:
        self._far.close()

    def _send_all(self) -> None:
        try:
            with suppress(ConnectionError):
                while ticket := self._inbox.recv(1):
                    self._send(self._slots[ticket[0]])
        finally:
            self._far.close()

    def _send(self, slot: Slot) -> None:
        slot.started, problem = True, ""
        inputs = [slot.away.get(tensor) or slot.read(tensor) for tensor in self._plan.reads]
        if sum(getattr(each, "nbytes", 0) for each in inputs) > MAX_TENSOR_BYTES:
            problem = f"its inputs are over the {MAX_TENSOR_BYTES:,} bytes that a link takes"
        self._sent.append((slot, time.monotonic(), problem))
        if slot.withdrawn or problem:
            self._far.send("skip", [])  # so that its receipt comes in its turn
        else:
            self._far.send("run", inputs, () if self._warming() else self._stay)

    def _deliver(self, reply: Reply) -> Receipt:
        """The part of the way there and back that no other request hid counts as copying."""
        slot, sent, problem = self._sent.popleft()
        if reply.outputs:
            tensors = dict(zip(self._plan.writes, reply.outputs, strict=True))
            slot.away |= {t: each for t, each in tensors.items() if isinstance(each, Away)}
            here = {t: each for t, each in tensors.items() if t not in slot.away}
            try:
                slot.write(list(here), list(here.values()), self._plan.keep)
            except MemoryError as error:
                problem = str(error)
        if problem:
            reply = Reply("failed", problem)
        started, self._last_reply = max(sent, self._last_reply), time.monotonic()
        copy = max(reply.copy, self._last_reply - started - reply.compute)
        started = max(sent, self._last_reply - reply.compute - copy)
        return Receipt(started, reply.compute, copy, reply.outcome, reply.error)
