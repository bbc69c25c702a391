"""One life of one worker, as the front process sees it."""

import os
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from stageline.pipeline.interpreter import describe_exit, start_module
from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.runtime.ticket import MAX_MESSAGE, TICKET, Hello, Orders, Receipt
from stageline.proto.arrays import Array

KILL_TIMEOUT = 30.0  # a process that is stuck in a driver can outlast SIGKILL


class Death(NamedTuple):
    """The worker has been reaped, so it can touch no slot any more."""

    cause: str


class WorkerProcess:
    """The kernel kills a worker when the *thread* that started it ends. Use one that lasts."""

    def __init__(
        self, plan: Plan, stage: int, replica: int, slots: Sequence[Slot], trial: list[Array] | None
    ) -> None:
        self.stage, self.replica = stage, replica
        self.hello: Hello | None = None
        self.tickets = 0  # sent and not yet answered
        self.proven = False  # it has come through a run
        self.killed_for = ""
        self.since = time.monotonic()  # when it began to load, to run a ticket, or to die
        self.link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        own, fds = plan.stages[stage], [slot.fd for slot in slots]
        with theirs, tempfile.TemporaryFile() as orders:
            pickle.dump(Orders(own, replica, plan.tensors, fds, trial), orders)
            orders.seek(0)
            self._process = start_module(
                "stageline.pipeline.runtime.worker",
                *(os.getpid(), theirs.fileno()),
                threads=own.replicas[replica].threads if own.part.function else 1,
                pass_fds=[theirs.fileno(), *fds],
                stdin=orders,
            )
        self.pid = self._process.pid
        self._reaper = threading.Thread(target=self._reap, name="stageline-reaper", daemon=True)
        self._reaper.start()

    def _reap(self) -> None:
        # The socket alone would miss a death, as any forked process can hold its other end open.
        # A pidfd would not, but older kernels and some sandboxes have none.
        self._process.wait()
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)  # what a Python stage started may have the slots
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RD)

    def send(self, slot: int) -> None:
        if not self.tickets:
            self.since = time.monotonic()
        self.tickets += 1
        with suppress(ConnectionError):  # it has died, and `receive` is about to say so
            self.link.send(TICKET.pack(slot), socket.MSG_NOSIGNAL)

    def receive(self) -> Hello | Receipt | Death | None:
        try:
            message = self.link.recv(MAX_MESSAGE)
        except ConnectionResetError:  # it left a ticket unread, but its receipts are still to come
            return None
        if not message:
            self.finish(time.monotonic() + 0.5)
            doing = "" if self.hello else " while loading"
            ended = f"its worker {describe_exit(self._process.returncode or 0)}{doing}"
            return Death(self.killed_for or ended)
        self.since = time.monotonic()
        if self.hello:
            receipt = Receipt.decode(message)
            self.proven |= receipt.outcome != "skipped"
            return receipt
        hello = Hello.decode(message)
        if hello.error or self.killed_for:
            self.kill(hello.error)
        else:
            self.hello = hello
        return self.hello

    def kill(self, cause: str) -> None:
        self.killed_for, self.since = self.killed_for or cause, time.monotonic()
        self._process.kill()

    def dismiss(self) -> None:
        """Ask an idle worker to exit. Kill one that is loading or running."""
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_WR)
        if self.tickets or self.hello is None:
            self._process.kill()

    def finish(self, deadline: float) -> None:
        """Return once the process is reaped, killing it if it is still there at `deadline`."""
        self._reaper.join(max(0.0, deadline - time.monotonic()))
        self._process.kill()
        self._reaper.join(KILL_TIMEOUT)
