"""Decides what runs where and when. It does no I/O: events come in, and legs go out.

A request, or a batch of them, is known here by its slot. It is granted its stages in legs. A leg
takes in every stage that has room for it now, so that the workers can hand it on by themselves:

    claim, submit --> [ a leg: stages 0, 1, 2 ] --> [ a leg: stage 3 ] --> landed, until released

Each stage has a line of the requests that have yet to pass it, oldest first. Those at its head
have places: `depth` of them, and one for each worker with a ticket. A stage is granted only to a
request that has a place in the lines after it. So at most `depth` requests wait before any stage,
and all other waiting happens before admission. And since the oldest request has a place
everywhere, no fork can fill a join with halves of requests.

Replicas can overtake each other. Callers keep their own results in order. A request with a lane
keeps its turn in that, and goes to the replica that has its state while that one lives.
"""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import attrgetter

from stageline.pipeline.core.topology import FRONT, Topology
from stageline.pipeline.worker.protocol import MAX_SLOTS, Leg, Task

# A worker holds the ticket it is running and the next, so that it never waits for us. One on
# another machine also has the one before, which is on its way back. More would only keep a
# cancelled request's place taken for longer, or bind a request to a replica too soon.
_TICKETS, _REMOTE_TICKETS = 2, 3

# Where most runs take less time than waking a process does, the stage's only worker holds more, and
# runs them in a row. One place stays without a ticket, for when those are all cancelled.
_QUICK_SECONDS, _QUICK_LEAD = 50e-6, 8

_age, _ungranted = attrgetter("age"), attrgetter("ungranted")


@dataclass(eq=False, slots=True)
class _Flight:
    """A request under way. Sets of stages are bits, here and in `_Line`."""

    slot: int
    age: int
    lane: int | None
    leader: "_Flight | None"  # in a ring: the request whose result it waits for
    skipped: int  # no output that it wants needs these, and they count as done
    attempt: int = 0  # the serial of the first leg since it last started over
    done: int = 0
    granted: int = 0  # and not answered yet
    halted: bool = False  # it gets no more legs, and lands once no worker has it
    cancelled: bool = False
    task: int = Task.RUN


@dataclass(eq=False, slots=True)
class _Line:
    """The requests that still need one stage."""

    stage: int
    bit: int
    needs: int  # its ancestors
    alike: int  # those of them that can be on one leg with it
    in_order: bool
    replicas: int
    usual_depth: int
    usual_window: int
    depth: int = 0
    window: int = 0  # tickets for each replica
    after: list["_Line"] = field(default_factory=list)
    pending: list[_Flight] = field(default_factory=list)
    ungranted: list[_Flight] = field(default_factory=list)
    tickets: dict[int, dict[_Flight, int]] = field(default_factory=dict)  # serials, by replica
    busy: int = 0  # the replicas that have any
    lead: int = 0  # of its quick runs over its slow ones, up to twice what makes it quick

    def count_run(self, quick: bool) -> bool:
        """Returns whether that has made the stage quick, or ended that."""
        if quick:
            self.lead += self.lead < 2 * _QUICK_LEAD
            return self.lead == _QUICK_LEAD
        self.lead -= self.lead > 0
        return self.lead == _QUICK_LEAD - 1

    def has_place(self, flight: _Flight) -> bool:
        places = self.depth + self.busy
        return len(self.pending) <= places or flight.age <= self.pending[places - 1].age

    def ready(self, flights: Iterable[_Flight]) -> list[_Flight]:
        """A ring keeps its order, so all wait behind one that waits for its leader."""
        unled = takewhile(lambda each: not each.leader, flights)
        return [each for each in unled if not self.needs & ~each.done]


def slots_for(topology: Topology, depth: int) -> int:
    """One for each place in a line. What a batch adds to several lines counts once."""
    nodes = topology.nodes
    plain = replace(topology, nodes=tuple(replace(node, batch=0) for node in nodes))
    workers = sum(node.replicas * (1 + node.batch) for node in nodes)
    return min(sum(depths(plain, depth)) + workers, MAX_SLOTS)


def depths(topology: Topology, depth: int) -> list[int]:
    """A line has a place for all that a stage before it can have under way, or that would idle."""
    nodes = topology.nodes
    under_way = [n.replicas * max(n.batch, _REMOTE_TICKETS if n.remote else 1) for n in nodes]
    return [
        max(depth, own - node.replicas, *(under_way[each] for each in ancestors))
        for node, own, ancestors in zip(nodes, under_way, topology.ancestors, strict=True)
    ]


class Scheduler:
    """The lines of one instance. It starts with no workers: requests wait for some to join."""

    def __init__(
        self, topology: Topology, depth: int, slots: int, serials: Iterator[int], pool: bool = False
    ) -> None:
        """With `pool`, any line may take all the slots while every stage is quick."""
        self._topology, self._slots, self._serials, self._pool = topology, slots, serials, pool
        self._lines = [self._line(i, room) for i, room in enumerate(depths(topology, depth))]
        for line, after in zip(self._lines, topology.after, strict=True):
            line.after = [self._lines[each] for each in after]
        self._first = [line for line in self._lines if not line.needs]
        self._everything = _bits(range(len(self._lines)))
        self.strayed = False  # some request has gone to another replica than its lane's
        self.free = list(reversed(range(slots)))  # a stack, so that few slots stay warm
        self.landed: list[tuple[int, bool]] = []  # slots, and whether they have passed all stages
        self._flights: dict[int, _Flight] = {}  # by slot
        self._claims = 0  # slots that are being filled
        self._may_start = False  # something may be able to start
        self._set_bounds()

    @property
    def idle(self) -> bool:
        return len(self.free) == self._slots

    @property
    def has_room(self) -> bool:
        for line in self._first:
            if len(line.pending) + self._claims >= line.depth + line.busy:
                return False
        return bool(self.free)

    @property
    def hungry(self) -> bool:
        """Whether a new request would start at once, and hold up none that is waiting."""
        if self._claims or any(line.busy == len(line.tickets) for line in self._first):
            return False
        return not any(map(self.queued, range(len(self._lines))))

    def queued(self, stage: int) -> int:
        """The requests that wait for the stage itself. This needs no lock."""
        line = self._lines[stage]
        running = sum(bool(line.ready(own.copy())) for own in line.tickets.copy().values())
        return max(0, len(line.ready(line.pending.copy())) - running)

    def workers(self, stage: int) -> int:
        return len(self._lines[stage].tickets)

    def tickets(self, stage: int, replica: int) -> dict[int, int]:
        """Slots by serial: those that a worker could run by now, and has not answered."""
        line = self._lines[stage]
        return {
            line.tickets[replica][each]: each.slot for each in line.ready(line.tickets[replica])
        }

    def ahead(self, stage: int) -> int:
        """How many requests a new one would find before it."""
        return len(self._lines[stage].pending) + self._claims

    def upstream(self, stage: int) -> list[int]:
        """The requests that still need `stage`."""
        return [flight.slot for flight in self._lines[stage].pending]

    def crossing(self, machine: int) -> list[int]:
        """The requests that may have tensors on a host, or on its links, and nowhere else."""
        return [slot for slot, flight in self._flights.items() if self._crosses(flight, machine)]

    def claim(self) -> int | None:
        """A slot to fill and then submit or unclaim, or None if the pipeline is full."""
        if not self.has_room:
            return None
        self._claims += 1
        return self.free.pop()

    def unclaim(self, slot: int) -> None:
        self._claims -= 1
        self.release(slot)

    def submit(
        self, slot: int, lane: int | None = None, leader: int | None = None, skipped: int = 0
    ) -> None:
        """No stage that it runs may need one that is `skipped`."""
        self._claims -= 1
        ahead = None if leader is None else self._flights[leader]
        self._flights[slot] = flight = _Flight(slot, next(self._serials), lane, ahead, skipped)
        for line in self._lines:
            if not skipped & line.bit:
                line.pending.append(flight)
                line.ungranted.append(flight)
        flight.done, self._may_start = skipped, True
        if skipped == self._everything:
            self._land(flight)

    def finish(
        self, stage: int, replica: int, slot: int, serial: int, succeeded: bool, seconds: float
    ) -> bool:
        """A worker has answered a ticket. Returns False for one that had been taken back."""
        line, flight = self._lines[stage], self._flights.get(slot)
        if not flight or line.tickets[replica].get(flight) != serial:
            return False
        if line.count_run(quick=succeeded and seconds < _QUICK_SECONDS):
            self._set_bounds()
        if not succeeded:
            self._revoke(line, flight)
            self.halt(slot)
            return True
        self._take_ticket(line, replica, flight)
        line.pending.remove(flight)
        flight.done |= line.bit
        if not flight.granted and (flight.halted or flight.done == self._everything):
            self._land(flight)
        return True

    def halt(self, slot: int) -> None:
        """Have it land as soon as no worker has it. It keeps its turn, for `start_over`."""
        flight = self._flights[slot]
        flight.halted = True
        if not flight.granted:
            self._land(flight)

    def cancel(self, slot: int) -> None:
        """Likewise, but give up its places now. Only those of its tickets stay taken."""
        self._leave_lines(self._flights[slot])
        self.halt(slot)

    def start_over(self, slot: int, afresh: bool = False) -> None:
        """For one that has landed unfinished. Unless `afresh`, the stages that it has passed count.

        They do not if any has left a tensor on a host. It does not wait for room again.
        """
        flight = self._flights[slot]
        if afresh or self._crosses(flight):
            for line in self._lines:
                if flight.done & ~flight.skipped & line.bit:
                    insort(line.pending, flight, key=_age)
                    insort(line.ungranted, flight, key=_age)
            flight.done = flight.skipped
        flight.attempt, flight.halted, self._may_start = 0, False, True

    def unlink(self, slot: int) -> dict[int, int]:
        """For one that has landed: its followers, each with its attempt or 0, wait no longer."""
        leader = self._flights[slot]
        followers = [each for each in self._flights.values() if each.leader is leader]
        for each in followers:
            each.leader = None
        return {each.slot: each.attempt for each in followers}

    def take_out(self, slot: int) -> None:
        """For one that has landed. The slot stays the caller's until it is released."""
        if (flight := self._flights.pop(slot)).done != self._everything:
            self._leave_lines(flight)

    def release(self, slot: int) -> None:
        self.free.append(slot)

    def join(self, stage: int, replica: int) -> None:
        self._lines[stage].tickets[replica] = {}
        self._may_start = True

    def leave(self, stage: int, replica: int) -> list[int]:
        """A worker is gone. Returns the requests that it had tickets for. They keep their turns."""
        line = self._lines[stage]
        for flight in (flights := list(line.tickets[replica])):
            self._revoke(line, flight)
            if self._topology.nodes[stage].batch:
                flight.task = Task.ALONE  # or nobody could tell which of a batch is to blame
            if flight.halted:
                self.halt(flight.slot)
        del line.tickets[replica]
        line.lead = 0
        self._set_bounds()
        return [flight.slot for flight in flights]

    def dispatch(self) -> list[Leg]:
        """Start what can start. That may make room for more, so it goes round until none does."""
        legs = []
        while self._may_start:
            self._may_start = False
            for line in filter(_ungranted, reversed(self._lines)):
                for flight in line.ungranted.copy():
                    if not line.needs & ~flight.done and (leg := self._grant(flight, line)):
                        legs.append(leg)
                    elif line.in_order or not line.has_place(flight):
                        break
        return legs

    def _line(self, stage: int, depth: int) -> _Line:
        """Where a request passes through the front anyway, a leg ends."""
        topology, nodes = self._topology, self._topology.nodes
        node, ancestors = nodes[stage], topology.ancestors[stage]
        near = (each for each in ancestors if nodes[each].remote == node.remote)
        alike = [] if node.on_ray else [each for each in near if not nodes[each].on_ray]
        window = max(node.batch, _REMOTE_TICKETS if node.remote else _TICKETS)
        if topology.sequences or (node.machine != FRONT and node.replicas == 1):
            window = self._slots  # steps are never cancelled, and a link's delay has to be filled
        needs, in_order = _bits(ancestors), topology.in_order[stage]
        return _Line(stage, 1 << stage, needs, _bits(alike), in_order, node.replicas, depth, window)

    def _set_bounds(self) -> None:
        pooled = self._pool and all(line.lead >= _QUICK_LEAD for line in self._lines)
        for line in self._lines:
            line.depth = max(line.usual_depth, self._slots - 1 if pooled else 0)
            quick = line.replicas == 1 and line.lead >= _QUICK_LEAD
            line.window = max(line.usual_window, line.depth if quick else 0)

    def _grant(self, flight: _Flight, first: _Line) -> Leg | None:
        """The longest leg that there is room for, if there is any at `first`."""
        if flight.halted or self._choose(first, flight) is None:
            return None
        serial, route, leg = next(self._serials), bytearray(len(self._lines)), 0
        for line in self._lines:
            unmet = line.needs & ~(flight.done | (leg & line.alike))
            if unmet or (flight.done | flight.granted) & line.bit:
                continue
            if (replica := self._choose(line, flight)) is not None:
                line.ungranted.remove(flight)
                line.busy += not line.tickets[replica]
                line.tickets[replica][flight] = serial
                route[line.stage], leg = replica + 1, leg | line.bit
        flight.granted |= leg
        flight.attempt, self._may_start = flight.attempt or serial, True
        follows = flight.leader.attempt if flight.leader else 0
        passed = flight.done & ~flight.skipped
        return Leg(serial, flight.slot, flight.attempt, passed, follows, flight.task, bytes(route))

    def _choose(self, line: _Line, flight: _Flight) -> int | None:
        """The replica that is to have it, unless it has to wait."""
        if not line.tickets or (line.ungranted[0] is not flight and not _may_pass(line, flight)):
            return None
        for after in line.after:
            if not (after.has_place(flight) or flight.skipped & after.bit):
                return None
        if flight.lane is not None:
            if (replica := flight.lane % line.replicas) not in line.tickets:
                replica, self.strayed = sorted(line.tickets)[flight.lane % len(line.tickets)], True
            return replica
        if line.replicas == 1 and len(line.tickets[0]) < line.window:
            return 0
        if line.needs & ~flight.done:  # only an idle replica is sure to be the right one by then
            return next((each for each, own in line.tickets.items() if not own), None)
        # Tickets for requests that are held up elsewhere must not keep this one waiting.
        load, _, replica = min((len(line.ready(t)), len(t), r) for r, t in line.tickets.items())
        return replica if load < line.window else None

    def _take_ticket(self, line: _Line, replica: int, flight: _Flight) -> None:
        del line.tickets[replica][flight]
        line.busy -= not line.tickets[replica]
        flight.granted &= ~line.bit
        self._may_start = True

    def _revoke(self, line: _Line, flight: _Flight) -> None:
        """Take back a ticket that will never be handed on, and so those that wait for it."""
        self._take_ticket(line, next(r for r, own in line.tickets.items() if flight in own), flight)
        if flight.cancelled:
            line.pending.remove(flight)
        else:
            insort(line.ungranted, flight, key=_age)
        for stage in self._topology.hands_to[line.stage]:
            if flight.granted & self._lines[stage].bit:
                self._revoke(self._lines[stage], flight)

    def _leave_lines(self, flight: _Flight) -> None:
        flight.cancelled = self._may_start = True
        for line in self._lines:
            if flight in line.ungranted:
                line.ungranted.remove(flight)
                line.pending.remove(flight)

    def _land(self, flight: _Flight) -> None:
        if (landed := (flight.slot, flight.done == self._everything)) not in self.landed:
            self.landed.append(landed)

    def _crosses(self, flight: _Flight, machine: int | None = None) -> bool:
        """Whether it is between two stages on hosts: any two, or with one of them on `machine`."""
        nodes, begun = self._topology.nodes, flight.done & ~flight.skipped | flight.granted
        return any(
            begun & both and flight.done & both != both
            for stage, sources in enumerate(self._topology.sources)
            for source in sources
            if FRONT not in (ends := (nodes[source].machine, nodes[stage].machine))
            if machine is None or machine in ends
            for both in [_bits([source, stage])]
        )


def _may_pass(line: _Line, flight: _Flight) -> bool:
    if line.in_order or flight.lane is None:
        return not line.in_order
    return next(each for each in line.ungranted if each.lane == flight.lane) is flight


def _bits(stages: Iterable[int]) -> int:
    return sum(1 << stage for stage in stages)
