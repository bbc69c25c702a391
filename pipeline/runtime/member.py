"""One life of one worker, as the front process sees it: tickets in, receipts out."""

import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple

from stageline.pipeline.runtime.linux import send_at_once
from stageline.pipeline.ticket import Hello, Receipt, read_receipts

KILL_TIMEOUT = 30.0  # a process that is stuck in a driver can outlast SIGKILL
_READ = 1 << 16


class Death(NamedTuple):
    """The worker is gone, and can touch no slot any more."""

    cause: str


class Member(ABC):
    def __init__(
        self, stage: int, replica: int, tickets: socket.socket, link: socket.socket
    ) -> None:
        self.stage, self.replica, self._outbox, self.link = stage, replica, tickets, link
        self.hello: Hello | None = None
        self.tickets = 0  # sent and not yet answered
        self.proven = False  # it has come through a run
        self.killed_for = ""
        self.born = time.monotonic()
        self.since = self.born  # when it began to load, to run a ticket, or to die
        self._unread = b""
        self._ending = "its worker is stuck"
        self._watcher = threading.Thread(target=self._watch, name="stageline-member", daemon=True)
        self._watcher.start()

    @abstractmethod
    def _live(self) -> str:
        """Return once the worker is gone, and say how it went."""

    @abstractmethod
    def _abort(self) -> None:
        """Have `_live` return soon. This may be called more than once."""

    def _watch(self) -> None:
        # The socket alone would miss a death, as any forked process can hold its other end open.
        self._ending = self._live()
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RD)

    def send(self, slots: list[int]) -> None:
        if not self.tickets:
            self.since = time.monotonic()
        self.tickets += len(slots)
        send_at_once(self._outbox, bytes(slots))  # if it has died, `receive` is about to say so

    def receive(self) -> Hello | list[Receipt] | Death | None:
        if not (data := self.link.recv(_READ)):
            self.finish(time.monotonic() + 0.5)
            return Death(self.killed_for or self._ending)
        self._unread += data
        self.since = time.monotonic()
        if self.hello:
            receipts, self._unread = read_receipts(self._unread)
            self.proven = self.proven or any(each.outcome != "skipped" for each in receipts)
            return receipts
        if not data.endswith(b"\n"):
            return None
        hello, self._unread = Hello.decode(self._unread), b""
        if hello.error or self.killed_for:
            self.kill(hello.error)
        else:
            self.hello = hello
        return self.hello

    def kill(self, cause: str) -> None:
        self.killed_for, self.since = self.killed_for or cause, time.monotonic()
        self._abort()

    def dismiss(self) -> None:
        """Ask an idle worker to exit. Kill one that is loading or running."""
        with suppress(OSError):
            self._outbox.shutdown(socket.SHUT_WR)
        if self.tickets or self.hello is None:
            self._abort()

    def finish(self, deadline: float) -> None:
        """Return once the worker is gone, killing it if it is still there at `deadline`."""
        self._watcher.join(max(0.0, deadline - time.monotonic()))
        self._abort()
        self._watcher.join(KILL_TIMEOUT)

    def close(self) -> None:
        self._outbox.close()
        self.link.close()


def one_way() -> tuple[socket.socket, socket.socket]:
    """Both ends block, whatever default timeout the user's program has set for sockets."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends
