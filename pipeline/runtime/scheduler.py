"""Decides what runs where and when. It does no I/O: events come in, and tickets go out.

Events only change the lines. After any number of them, `dispatch` says which tickets to send.

A request, or a batch of them, is known here by its slot. Each stage has a line of them, first in,
first out, which its replicas share:

    claim, submit --> [ waiting | sent ] --> [ waiting | sent ] --> out, until released
                          stage 0                stage 1

A stage starts a request only when there will be room for it in the next line. So no line ever
has more than `depth` requests waiting, and all other waiting happens before admission. The
line after a stage with more replicas than that has a place for each, or some could never work.

A worker that dies puts its requests back at the head of its line, in their order. The one that it
was running then waits too, over and above `depth`.

Replicas can overtake each other. Callers keep their own results in order. A request with a lane
goes to the replica that has its state, and waits for that one while it lives.
"""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

# A worker holds the ticket it is running and the next, so that it never waits for us. One on
# another machine also has the one before, which is on its way back.
_TICKETS, _REMOTE_TICKETS = 2, 3

# Where a run takes less time than waking a process does, the stage's only worker holds more, and
# runs them in a row. Elsewhere that would just keep a cancelled request's place taken for longer.
_QUICK_SECONDS, _QUICK_STREAK, _QUICK_TICKETS = 300e-6, 8, 32


Tickets = dict[tuple[int, int], list[int]]  # slots, by stage and replica


@dataclass(eq=False, slots=True)
class _Line:
    """The requests at one stage."""

    stage: int
    depth: int
    window: int = _TICKETS  # tickets for each replica
    lone: bool = False  # it has one replica, and that is on this machine
    sent: dict[int, deque[int]] = field(default_factory=dict)  # by replica; the first is running
    waiting: deque[int] = field(default_factory=deque)
    tickets: int = 0  # in all of `sent`
    queued: int = 0  # those that are waiting, or sent and not running
    streak: int = 0  # of quick runs
    before: "_Line" = field(init=False)
    after: "_Line" = field(init=False)


def depths(replicas: Sequence[int], depth: int, remote: Container[int] = ()) -> list[int]:
    """Lines before and after a remote stage have a place for all that it can have under way."""
    under_way = [_REMOTE_TICKETS * count * (i in remote) for i, count in enumerate(replicas)]
    feeding = [1, *map(max, replicas, under_way)]
    return [max(depth, feeding[i], under_way[i] - count) for i, count in enumerate(replicas)]


class Scheduler:
    """The lines of one instance. It starts with no workers: requests wait for some to join."""

    def __init__(
        self, replicas: Sequence[int], depth: int, slots: int, remote: Container[int] = ()
    ) -> None:
        self._lines = [
            _Line(i, room, _REMOTE_TICKETS)
            if i in remote
            else _Line(i, room, lone=replicas[i] == 1)
            for i, room in enumerate(depths(replicas, depth, remote))
        ]
        self._first, self._outside = self._lines[0], _Line(-1, depth=slots)  # it stays empty
        for before, after in pairwise([self._outside, *self._lines, self._outside]):
            before.after, after.before = after, before
        self.strayed = False  # some request has gone to another replica than its lane's
        self._slots, self._replicas = slots, replicas
        self._lanes: dict[int, int] = {}  # by slot; all requests have one, or none has
        self.free = list(reversed(range(slots)))  # a stack, so that few slots stay warm
        self._cancelled: set[int] = set()
        self._stirred: list[_Line] = []  # those that may have something to start
        self._claims = 0  # slots that are being filled

    @property
    def idle(self) -> bool:
        return len(self.free) == self._slots

    @property
    def has_room(self) -> bool:
        return bool(self.free) and self._first.queued + self._claims < self._first.depth

    @property
    def hungry(self) -> bool:
        """Whether a new request would start at once, and hold up none that is waiting."""
        waiting = self._claims or any(line.queued for line in self._lines)
        return not waiting and not all(self._first.sent.values())

    def queued(self, stage: int) -> int:
        return self._lines[stage].queued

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
        self._claims += 1
        return self.free.pop()

    def unclaim(self, slot: int) -> None:
        self._claims -= 1
        self.release(slot)

    def submit(self, slot: int, lane: int | None = None) -> None:
        self._claims -= 1
        if lane is not None:
            self._lanes[slot] = lane
        self.start_over(slot)

    def start_over(self, slot: int) -> None:
        """For a slot that is out. It has been admitted once, so it does not wait for room."""
        self._first.waiting.append(slot)
        self._first.queued += 1
        self._stirred.append(self._first)

    def finish(self, stage: int, replica: int, succeeded: bool, seconds: float) -> tuple[int, bool]:
        """A worker has returned its oldest ticket.

        Returns the slot, and whether it is out: it has left the lines, and waits to be released.
        """
        line = self._lines[stage]
        sent, after = line.sent[replica], line.after
        slot = sent.popleft()
        line.tickets -= 1
        if sent:
            line.queued -= 1
            self._stirred.append(line.before)
        line.streak = line.streak + 1 if succeeded and seconds < _QUICK_SECONDS else 0
        self._stirred += line, after
        if not succeeded or after is self._outside or slot in self._cancelled:
            return slot, True
        after.waiting.append(slot)
        after.queued += 1
        return slot, False

    def cancel(self, slot: int) -> bool:
        """Free the slot now (True) or, if a worker has it, have it come out when that is done."""
        for line in self._lines:
            if slot in line.waiting:
                line.waiting.remove(slot)
                line.queued -= 1
                self.release(slot)
                self._stirred.append(line.before)
                return True
        self._cancelled.add(slot)
        return False

    def release(self, slot: int) -> None:
        self._cancelled.discard(slot)
        self.free.append(slot)

    def join(self, stage: int, replica: int) -> None:
        self._lines[stage].sent[replica] = deque()
        self._stirred.append(self._lines[stage])

    def leave(self, stage: int, replica: int, evict: bool = False) -> list[int]:
        """A worker is gone. Returns the slots that are out: with `evict`, also the running one."""
        line = self._lines[stage]
        sent = line.sent.pop(replica)
        out = [slot for slot in sent if slot in self._cancelled or (evict and slot == sent[0])]
        line.waiting.extendleft(slot for slot in reversed(sent) if slot not in out)
        line.tickets -= len(sent)
        line.queued += bool(sent) - len(out)
        line.streak = 0
        self._stirred += line.before, line
        return out

    def dispatch(self) -> Tickets:
        """Start what can start. Each line that gets shorter makes room for the one before."""
        tickets: Tickets = {}
        while self._stirred:
            if (line := self._stirred.pop()).waiting:
                self._start(line, tickets)
        return tickets

    def _start(self, line: _Line, tickets: Tickets) -> None:
        window = _QUICK_TICKETS if line.lone and line.streak >= _QUICK_STREAK else line.window
        limit = min(window * len(line.sent), line.after.depth - line.after.queued)
        while line.waiting and line.tickets < limit:
            if line.lone or not self._lanes:
                slot, replica = line.waiting.popleft(), 0 if line.lone else _least_busy(line)
            elif found := self._take_in_lane(line):
                slot, replica = found
            else:
                return
            if not (sent := line.sent[replica]):
                line.queued -= 1
                self._stirred.append(line.before)
            sent.append(slot)
            tickets.setdefault((line.stage, replica), []).append(slot)
            line.tickets += 1

    def _take_in_lane(self, line: _Line) -> tuple[int, int] | None:
        """The first request whose replica has room. So each lane keeps its order."""
        for slot in line.waiting:
            lane = self._lanes[slot]
            if (replica := lane % self._replicas[line.stage]) not in line.sent:
                replica, self.strayed = sorted(line.sent)[lane % len(line.sent)], True
            if len(line.sent[replica]) < line.window:
                line.waiting.remove(slot)
                return slot, replica
        return None


def _least_busy(line: _Line) -> int:
    return min(line.sent, key=lambda each: (len(line.sent[each]), each))
