"""A worker's inbox: the pipe from which it reads its tickets, and when they let it run."""

import os
from collections import deque
from functools import lru_cache
from select import POLLIN, poll

from stageline.common.waiting import LONGEST_WAIT
from stageline.pipeline.worker.protocol import (
    MAX_SLOTS,
    OWN,
    PARENT,
    Ticket,
    WorkerInit,
    starts_at_parent,
    ticket_format,
)


class Inbox:
    """The reading end. The pipe outlives its workers, so their neighbours never need another.

    A run is due once each of its senders has sent the ticket. A ticket that comes twice counts
    once, and one from before this worker's birth has been taken back.
    """

    def __init__(self, fd: int, init: WorkerInit) -> None:
        self._fd, self._init, self._format = fd, init, ticket_format(init.topology)
        self._due: deque[Ticket] = deque()
        self._serials, self._missing = [0] * MAX_SLOTS, [0] * MAX_SLOTS  # by slot; senders, as bits
        self._senders = lru_cache(MAX_SLOTS)(self._find_senders)
        self._poll = poll()
        self._poll.register(fd, POLLIN)

    def take(self) -> Ticket:
        while not self._due:
            self._read()
        return self._due.popleft()

    def take_all(self, timeout: float) -> list[Ticket]:
        """Those that are due, after waiting up to so many seconds for any to come."""
        if self._poll.poll(0 if self._due else 1000 * max(0, min(timeout, LONGEST_WAIT))):
            self._read()
        due, self._due = self._due, deque()
        return list(due)

    def peek(self) -> Ticket | None:
        """What `take` will return, if that is known without waiting."""
        if not self._due and self._poll.poll(0):
            self._read()
        return self._due[0] if self._due else None

    def _read(self) -> None:
        if not (data := os.read(self._fd, MAX_SLOTS * self._format.size)):
            raise BrokenPipeError
        for ticket in self._format.iter_unpack(data):
            serial, slot, _, sender, route = ticket
            if serial < self._init.birth:
                continue
            if slot == OWN or self._completes(serial, slot, sender, route):
                self._due.append(ticket)

    def _completes(self, serial: int, slot: int, sender: int, route: bytes) -> bool:
        if serial > self._serials[slot]:
            self._serials[slot], self._missing[slot] = serial, self._senders(route)
        if serial < self._serials[slot] or not (missing := self._missing[slot]):
            return False
        self._missing[slot] = missing = missing & ~(1 << sender)
        return not missing

    def _find_senders(self, route: bytes) -> int:
        topology, stage = self._init.topology, self._init.stage
        senders = [each for each in topology.handed_by[stage] if route[each]]
        senders += [PARENT] * starts_at_parent(topology, stage, route)
        return sum(1 << each for each in senders)
