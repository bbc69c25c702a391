"""Decides what runs where and when. It does no I/O: events come in, and tickets go out.

A request is known here by its slot. Each stage has a line of them, first in, first out:

    claim, submit --> [ waiting | sent ] --> [ waiting | sent ] --> out, until released
                          stage 0                stage 1

A stage starts a request only when there will be room for it in the next line. So no line ever
has more than `depth` requests waiting, and all other waiting happens at the entrance.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

# A worker holds the ticket it is running and the next, so that it never waits for us.
_TICKETS_PER_WORKER = 2


class Ticket(NamedTuple):
    stage: int
    slot: int


class Finished(NamedTuple):
    slot: int
    out: bool  # it has left the lines, and its slot waits to be released
    tickets: list[Ticket]


@dataclass
class _Line:
    waiting: deque[int] = field(default_factory=deque)
    sent: deque[int] = field(default_factory=deque)  # the first of these is running


class Scheduler:
    """It starts paused: requests are accepted, but no tickets go out."""

    def __init__(self, stages: int, depth: int, slots: int) -> None:
        self._lines = [_Line() for _ in range(stages)]
        self._depth = depth
        self._slots = slots
        self._free = list(reversed(range(slots)))  # a stack, so that few slots stay warm
        self._cancelled: set[int] = set()
        self._paused = True
        self.claims = 0  # slots being filled by callers

    @property
    def idle(self) -> bool:
        return len(self._free) == self._slots

    @property
    def has_room(self) -> bool:
        return bool(self._free) and self.queued(0) + self.claims < self._depth

    def queued(self, stage: int) -> int:
        line = self._lines[stage]
        return len(line.waiting) + max(0, len(line.sent) - 1)

    def upstream(self, stage: int) -> list[int]:
        """The requests that still need `stage`."""
        return [slot for line in self._lines[: stage + 1] for slot in (*line.sent, *line.waiting)]

    def claim(self) -> int | None:
        """A slot to fill and then submit or unclaim, or None if the pipeline is full."""
        if not self.has_room:
            return None
        self.claims += 1
        return self._free.pop()

    def unclaim(self, slot: int) -> None:
        self.claims -= 1
        self.release(slot)

    def submit(self, slot: int) -> list[Ticket]:
        self.claims -= 1
        self._lines[0].waiting.append(slot)
        return self._start(0)

    def finish(self, stage: int, succeeded: bool) -> Finished:
        """The stage has returned its oldest ticket."""
        slot = self._lines[stage].sent.popleft()
        out = not succeeded or slot in self._cancelled or stage == len(self._lines) - 1
        tickets = []
        if not out:
            self._lines[stage + 1].waiting.append(slot)
            tickets = self._start(stage + 1)
        return Finished(slot, out, tickets + self._pull(stage))

    def cancel(self, slot: int) -> list[Ticket]:
        """Free the slot now or, if a worker has it, have it come out when the worker is done."""
        for stage, line in enumerate(self._lines):
            if slot in line.waiting:
                line.waiting.remove(slot)
                self.release(slot)
                return self._pull(stage)
        self._cancelled.add(slot)
        return []

    def release(self, slot: int) -> None:
        self._cancelled.discard(slot)
        self._free.append(slot)

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> list[Ticket]:
        self._paused = False
        stages = reversed(range(len(self._lines)))
        return [ticket for stage in stages for ticket in self._start(stage)]

    def _pull(self, stage: int) -> list[Ticket]:
        """A line got shorter. Start what that allows, there and as far back as it makes room."""
        tickets = self._start(stage)
        while stage > 0 and (more := self._start(stage - 1)):
            tickets += more
            stage -= 1
        return tickets

    def _start(self, stage: int) -> list[Ticket]:
        line = self._lines[stage]
        limit = 0 if self._paused else _TICKETS_PER_WORKER
        if stage + 1 < len(self._lines):
            limit = min(limit, self._depth - self.queued(stage + 1))
        tickets = []
        while line.waiting and len(line.sent) < limit:
            line.sent.append(line.waiting.popleft())
            tickets.append(Ticket(stage, line.sent[-1]))
        return tickets
