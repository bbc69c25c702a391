"""A worker on this machine: a process of its own."""

import os
import pickle
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from stageline.pipeline.interpreter import describe_exit, start_module
from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.member import Member, one_way
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.ticket import Orders
from stageline.proto.arrays import Array


class WorkerProcess(Member):
    """The kernel kills a worker when the *thread* that started it ends. Use one that lasts."""

    def __init__(
        self, plan: Plan, stage: int, replica: int, slots: Sequence[Slot], trial: list[Array] | None
    ) -> None:
        (tickets, inbox), (link, outbox) = one_way(), one_way()
        own, fds = plan.stages[stage], [slot.fd for slot in slots]
        with inbox, outbox, tempfile.TemporaryFile() as orders:
            pickle.dump(Orders(own, replica, plan.tensors, fds, trial), orders)
            orders.seek(0)
            self._process = start_module(
                "stageline.pipeline.runtime.worker",
                *(os.getpid(), inbox.fileno(), outbox.fileno()),
                threads=own.replicas[replica].threads if own.part.function else 1,
                pass_fds=[inbox.fileno(), outbox.fileno(), *fds],
                stdin=orders,
            )
        super().__init__(stage, replica, tickets, link)

    def _live(self) -> str:
        status = self._process.wait()  # older kernels and some sandboxes have no pidfds
        with suppress(OSError):  # whatever a Python stage has started may have the slots
            os.killpg(self._process.pid, signal.SIGKILL)
        return f"its worker {describe_exit(status)}{'' if self.hello else ' while loading'}"

    def _abort(self) -> None:
        self._process.kill()
