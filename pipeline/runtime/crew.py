"""A Plan's worker processes, as the engine sees them."""

import os
import pickle
import select
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from stageline.pipeline.interpreter import describe_exit, start_module
from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.runtime.ticket import MAX_MESSAGE, TICKET, Hello, Receipt

_EXIT_GRACE = 2.0  # how long idle workers get to exit by themselves
_STDERR = 2


class Death(NamedTuple):
    cause: str


class Worker:
    """The kernel kills a worker when the *thread* that started it ends. Use one that lasts."""

    def __init__(self, plan: Plan, stage: int, replica: int, slots: Sequence[Slot]) -> None:
        self.stage, self.replica = stage, replica
        own = plan.stages[stage]
        self.hello: Hello | None = None
        self.tickets = 0  # sent and not yet answered
        self.link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, tempfile.TemporaryFile() as orders:
            pickle.dump(own, orders)
            orders.seek(0)
            fds = [slot.fd for slot in slots]
            self.process = start_module(
                "stageline.pipeline.runtime.worker",
                *(os.getpid(), theirs.fileno(), replica, plan.tensors, *fds),
                threads=own.replicas[replica].threads if own.part.function else 1,
                pass_fds=[theirs.fileno(), *fds],
                stdin=orders,
                stdout=_STDERR,  # what a driver prints must not end up in our output
            )
        self._reaper = threading.Thread(target=self._reap, name="stageline-reaper", daemon=True)
        self._reaper.start()

    def _reap(self) -> None:
        # The socket alone would miss a death, as any forked process can hold its other end open.
        # A pidfd would not, but older kernels and some sandboxes have none.
        self.process.wait()
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RD)

    def send(self, slot: int) -> None:
        self.tickets += 1
        with suppress(ConnectionError):  # it has died, and `receive` is about to say so
            self.link.send(TICKET.pack(slot), socket.MSG_NOSIGNAL)

    def receive(self) -> Hello | Receipt | Death:
        message = b""
        with suppress(ConnectionError):
            message = self.link.recv(MAX_MESSAGE)
        if not message:
            self.finish(time.monotonic() + _EXIT_GRACE)
            return Death(f"its worker {describe_exit(self.process.returncode)}")
        if self.hello is None:
            self.hello = Hello.decode(message)
            return self.hello
        return Receipt.decode(message)

    def finish(self, deadline: float) -> None:
        """Return once the process is reaped, killing it if it is still there at `deadline`."""
        self._reaper.join(max(0.0, deadline - time.monotonic()))
        self.process.kill()
        self._reaper.join()


class Crew:
    def __init__(self, alarm: int) -> None:
        """`alarm` is an eventfd with which other threads end a wait in `events`."""
        self._alarm = alarm
        self._workers: dict[int, Worker] = {}  # by descriptor
        self._poll = select.epoll()
        self._poll.register(alarm, select.EPOLLIN)

    def start(self, plan: Plan, slots: Sequence[Slot]) -> list[list[Worker]]:
        """The workers, by stage and replica."""
        return [
            [self._add(Worker(plan, i, replica, slots)) for replica in range(len(stage.replicas))]
            for i, stage in enumerate(plan.stages)
        ]

    def _add(self, worker: Worker) -> Worker:
        self._workers[worker.link.fileno()] = worker
        self._poll.register(worker.link, select.EPOLLIN)
        return worker

    def events(self, deadline: float) -> Iterator[tuple[Worker, Hello | Receipt | Death]]:
        """Wait for workers to report, for the alarm or for `deadline`, whichever is first."""
        for fd, _ in self._poll.poll(min(max(0.0, deadline - time.monotonic()), 86_400)):
            if fd == self._alarm:
                os.eventfd_read(fd)
                continue
            worker = self._workers[fd]
            event = worker.receive()
            if isinstance(event, Death):
                self._poll.unregister(fd)
            yield worker, event

    def close(self) -> None:
        """Ask idle workers to exit, and kill those that are loading or running."""
        for worker in self._workers.values():
            with suppress(OSError):
                worker.link.shutdown(socket.SHUT_WR)
            if worker.tickets or worker.hello is None:
                worker.process.kill()
        deadline = time.monotonic() + _EXIT_GRACE
        for worker in self._workers.values():
            worker.finish(deadline)
            worker.link.close()
        self._poll.close()
