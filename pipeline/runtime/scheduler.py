"""Decides what runs where and when. It does no I/O: events come in, and tickets go out.

Events only change the lines. After any number of them, `dispatch` says which tickets to send.

A request, or a batch of them, is known here by its slot. Each stage has a line of them, first in,
first out, which its replicas share:

    claim, submit --> [ waiting | sent ] --> [ waiting | sent ] --> out, until released
                          stage 0                stage 1

A stage starts a request only when there will be room for it in the next line. So no line ever
has more than `depth` requests waiting, and all other waiting happens at the entrance. The line
after a stage with more replicas than that has a place for each, or some could never work.

A worker that dies puts its requests back at the head of its line, in their order. The one that it
was running then waits too, over and above `depth`.

Replicas can overtake each other. Callers keep their own results in order.
"""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A worker holds the ticket it is running and the next, so that it never waits for us. One on
# another machine also has the one before, which is on its way back.
_TICKETS, _REMOTE_TICKETS = 2, 3

# Where a run takes less time than waking a process does, the stage's only worker holds more, and
# runs them in a row. Elsewhere that would just keep a cancelled request's place taken for longer.
_QUICK_SECONDS, _QUICK_STREAK, _QUICK_TICKETS = 300e-6, 8, 32


class Tickets(NamedTuple):
    stage: int
    replica: int
    slots: list[int]


@dataclass(slots=True)
class _Line:
    depth: int
    window: int  # tickets for each replica
    sent: dict[int, deque[int]] = field(default_factory=dict)  # by replica; the first is running
    waiting: deque[int] = field(default_factory=deque)
    tickets: int = 0  # in all of `sent`
    running: int = 0  # replicas that hold any
    streak: int = 0  # of quick runs


def depths(replicas: Sequence[int], depth: int, remote: Container[int] = ()) -> list[int]:
    """Lines before and after a remote stage have a place for all that it can have under way."""
    under_way = [_REMOTE_TICKETS * count * (i in remote) for i, count in enumerate(replicas)]
    feeding = [1, *map(max, replicas, under_way)]
    return [max(depth, feeding[i], under_way[i] - count) for i, count in enumerate(replicas)]


class Scheduler:
    """It starts with no workers: requests are accepted, and wait for some to join."""

    def __init__(
        self, replicas: Sequence[int], depth: int, slots: int, remote: Container[int] = ()
    ) -> None:
        self._lines = [
            _Line(room, _REMOTE_TICKETS if i in remote else _TICKETS)
            for i, room in enumerate(depths(replicas, depth, remote))
        ]
        self._lone = [count == 1 and i not in remote for i, count in enumerate(replicas)]
        self._slots = slots
        self._free = list(reversed(range(slots)))  # a stack, so that few slots stay warm
        self._cancelled: set[int] = set()
        self._stirred: set[int] = set()  # the stages that may have something to start
        self.claims = 0  # slots being filled by callers

    @property
    def idle(self) -> bool:
        return len(self._free) == self._slots

    @property
    def has_room(self) -> bool:
        return bool(self._free) and self.queued(0) + self.claims < self._lines[0].depth

    @property
    def hungry(self) -> bool:
        """Whether a new request would start at once, and hold up none that is waiting."""
        first = self._lines[0]
        waiting = any(map(self.queued, range(len(self._lines))))
        return first.running < len(first.sent) and not waiting

    def queued(self, stage: int) -> int:
        line = self._lines[stage]
        return len(line.waiting) + line.tickets - line.running

    def workers(self, stage: int) -> int:
        return len(self._lines[stage].sent)

    def running(self, stage: int, replica: int) -> int | None:
        return next(iter(self._lines[stage].sent[replica]), None)

    def upstream(self, stage: int) -> list[int]:
        """The requests that still need `stage`."""
        lines = self._lines[: stage + 1]
        queues = (queue for line in lines for queue in (*line.sent.values(), line.waiting))
        return [slot for queue in queues for slot in queue]

    def claim(self) -> int | None:
        """A slot to fill and then submit or unclaim, or None if the pipeline is full."""
        if not self.has_room:
            return None
        self.claims += 1
        return self._free.pop()

    def unclaim(self, slot: int) -> None:
        self.claims -= 1
        self.release(slot)

    def submit(self, slot: int) -> None:
        self.claims -= 1
        self.start_over(slot)

    def start_over(self, slot: int) -> None:
        """For a slot that is out. It has been admitted once, so it does not wait for room."""
        self._lines[0].waiting.append(slot)
        self._stirred.add(0)

    def finish(self, stage: int, replica: int, succeeded: bool, seconds: float) -> tuple[int, bool]:
        """A worker has returned its oldest ticket.

        Returns the slot, and whether it is out: it has left the lines, and waits to be released.
        """
        line = self._lines[stage]
        sent = line.sent[replica]
        slot = sent.popleft()
        line.tickets -= 1
        line.running -= not sent
        line.streak = line.streak + 1 if succeeded and seconds < _QUICK_SECONDS else 0
        self._stirred.update((stage - 1, stage, stage + 1))
        out = not succeeded or slot in self._cancelled or line is self._lines[-1]
        if not out:
            self._lines[stage + 1].waiting.append(slot)
        return slot, out

    def cancel(self, slot: int) -> bool:
        """Free the slot now (True) or, if a worker has it, have it come out when that is done."""
        for stage, line in enumerate(self._lines):
            if slot in line.waiting:
                line.waiting.remove(slot)
                self.release(slot)
                self._stirred.add(stage - 1)
                return True
        self._cancelled.add(slot)
        return False

    def release(self, slot: int) -> None:
        self._cancelled.discard(slot)
        self._free.append(slot)

    def join(self, stage: int, replica: int) -> None:
        self._lines[stage].sent[replica] = deque()
        self._stirred.add(stage)

    def leave(self, stage: int, replica: int, evict: bool = False) -> list[int]:
        """A worker is gone. Returns the slots that are out: with `evict`, also the running one."""
        line = self._lines[stage]
        sent = line.sent.pop(replica)
        line.tickets -= len(sent)
        line.running -= bool(sent)
        line.streak = 0
        out = [slot for slot in sent if slot in self._cancelled or (evict and slot == sent[0])]
        line.waiting.extendleft(slot for slot in reversed(sent) if slot not in out)
        self._stirred.update((stage - 1, stage))
        return out

    def dispatch(self) -> list[Tickets]:
        """Start what can start. Each line that gets shorter makes room for the one before."""
        tickets: list[Tickets] = []
        while self._stirred:
            stage = self._stirred.pop()
            if 0 <= stage < len(self._lines) and self._lines[stage].waiting:
                tickets += self._start(stage)
        return tickets

    def _start(self, stage: int) -> list[Tickets]:
        line = self._lines[stage]
        quick = line.streak >= _QUICK_STREAK and self._lone[stage]
        limit = (_QUICK_TICKETS if quick else line.window) * len(line.sent)
        if stage + 1 < len(self._lines):
            limit = min(limit, self._lines[stage + 1].depth - self.queued(stage + 1))
        tickets = []
        while (count := min(len(line.waiting), limit - line.tickets)) > 0:
            if self._lone[stage]:
                replica = 0
            else:
                replica, count = min(line.sent, key=lambda each: (len(line.sent[each]), each)), 1
            if not line.sent[replica]:
                line.running += 1
                self._stirred.add(stage - 1)
            slots = [line.waiting.popleft() for _ in range(count)]
            line.sent[replica] += slots
            line.tickets += count
            tickets.append(Tickets(stage, replica, slots))
        return tickets
