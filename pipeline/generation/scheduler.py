"""Decides which sequences make up each step of a language model. It does no I/O.

    admit --> prefilling --> joining --> in a group --> finished, and its cache remembered
                  ^             ^          |    |
                  |             '- paused -'    |     its reader is far behind
                  '--------- replay ------------'     a stage has lost its cache

A prompt runs alone, in chunks that follow each other through the stages. Then its sequence joins
a group, whose members take each step together. There is a group for each worker, so that all
have work. A lane is a choice of one replica in every stage, and a sequence stays in its own.

Where the stages can pass tokens round by themselves, a group that is not about to change runs
ahead: its next step starts out before the tokens for it are known.
"""

import itertools
import math
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from stageline.common.generation import FinishReason
from stageline.pipeline.stages.step import NO_TOKEN, Action, Row, Sampling, Step

CHUNK = 64  # tokens of a prompt in one step: as fast as more, and others wait less
AHEAD = 64  # unread tokens, at which a sequence pauses
REMEMBER = 600.0  # seconds for which a conversation's cache is kept


class Grouping(NamedTuple):
    """How the sequences of a pipeline are divided."""

    places: int
    lanes: int
    groups: int  # in each lane

    @classmethod
    def of(cls, replicas: list[int], places: int) -> Self:
        lanes = min(math.lcm(*replicas), places)
        return cls(places, lanes, math.ceil(sum(replicas) / lanes))

    @property
    def size(self) -> int:
        """The most members that a group can have."""
        return math.ceil(self.places / (self.lanes * self.groups))

    @property
    def rows(self) -> int:
        return self.lanes * self.groups * self.size


class Shaping(NamedTuple):
    """The shapes of steps on which a model is known to be right."""

    context: int
    chunk: int = CHUNK
    batched: bool = True
    # If over 1, a width is this times a power of two, and a chunk is a power of two. So a GPU
    # captures few shapes.
    bucket: int = 1

    def count(self, left: int) -> int:
        """How many of a prompt's tokens that are left go into its next step."""
        count = min(self.chunk, left)
        return 1 << count.bit_length() - 1 if self.bucket > 1 else count

    def step(self, rows: list[Row], tokens: list[list[int]], first: int = 0) -> Step:
        width = max(row.past for row in rows) + len(tokens[0])
        if self.bucket > 1:
            width = self.bucket << ((width - 1) // self.bucket).bit_length()
        return Step(Action.RUN, rows, tokens, min(width, self.context), first)


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and its answer so far."""

    tokens: list[int]
    limit: int  # it ends at so many tokens
    sampling: Sampling
    end_tokens: Container[int]
    unread: deque[tuple[int, FinishReason | None]] = field(default_factory=deque)  # any thread pops
    paused: bool = False
    place: int = -1
    cached: int = 0  # the tokens that the stages have, once the steps under way are done
    stamp: int = 0  # of that version
    epoch: int = 0  # the results of steps from earlier ones are void


@dataclass(eq=False, slots=True)
class _Group:
    """Sequences that take their steps together."""

    first: int
    members: list[Sequence] = field(default_factory=list)
    steps: list["ScheduledStep"] = field(default_factory=list)  # under way, oldest first


@dataclass(eq=False, slots=True)
class _Lane:
    """The sequences that share their replicas."""

    groups: list[_Group]
    prefilling: deque[Sequence] = field(default_factory=deque)  # they take turns
    joining: deque[Sequence] = field(default_factory=deque)
    chunked: int = 0  # the tokens of prompts that are under way


class ScheduledStep(NamedTuple):
    """A step, and what its results are for."""

    step: Step
    lane: int
    members: tuple[tuple[Sequence, int], ...] = ()  # each with its epoch
    group: _Group | None = None
    yields: bool = False  # it takes its members to their ends, so its tokens are their next


class StepScheduler:
    """The sequences of one instance. After any events, `schedule` says which steps to start."""

    def __init__(self, grouping: Grouping, shaping: Shaping) -> None:
        self._grouping, self._shaping = grouping, shaping
        if not shaping.batched:
            grouping = grouping._replace(groups=math.ceil(grouping.places / grouping.lanes))
        firsts = itertools.count(0, grouping.size)
        self._lanes = [
            _Lane([_Group(next(firsts)) for _ in range(grouping.groups)])
            for _ in range(grouping.lanes)
        ]
        self._free = list(range(grouping.places))
        self._to_free: set[int] = set()  # free places whose caches the stages still hold
        self._remembered: dict[Sequence, float] = {}  # finished, each until when; oldest first
        self._paused: list[Sequence] = []
        self._stamps = itertools.count(1)

    @property
    def has_room(self) -> bool:
        return bool(self._free or self._remembered or any(s.place >= 0 for s in self._paused))

    @property
    def due(self) -> float:
        """When `schedule` will have more to do, if nothing happens."""
        return next(iter(self._remembered.values()), math.inf)

    def admit(self, sequence: Sequence) -> None:
        """Give it a place. It takes over a conversation's cache only if it continues all of it.

        A shared beginning would do too, but then timing would let a client guess another's prompt.
        """
        tokens = sequence.tokens
        earlier = [old for old in self._remembered if tokens[: len(old.tokens)] == old.tokens]
        earlier = [old for old in earlier if old.cached < len(tokens)]
        if old := max(earlier, key=lambda each: each.cached, default=None):
            del self._remembered[old]
            sequence.place, sequence.cached, sequence.stamp = old.place, old.cached, old.stamp
        else:
            sequence.place = self._take_place()
        self._lane(sequence).prefilling.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End one that has not finished."""
        self._take_out(sequence)
        self._release(sequence)

    def replay(self, sequence: Sequence) -> None:
        """Have its cache built again, from all of its tokens as one prompt."""
        self._take_out(sequence)
        sequence.cached = sequence.stamp = 0
        self._lane(sequence).prefilling.append(sequence)

    def schedule(self, now: float, hurry: bool) -> Iterator[ScheduledStep]:
        """In a `hurry`, no sequence waits for its reader."""
        while self.due <= now:
            self._forget_oldest()
        for group in (group for lane in self._lanes for group in lane.groups):
            for each in [] if hurry or group.steps else group.members.copy():
                if len(each.unread) >= AHEAD:
                    self._take_out(each)
                    self._paused.append(each)
                    each.paused = True
        self._resume(hurry)  # after the pausing, which a reader may have missed
        while self._to_free:
            place = self._to_free.pop()
            yield ScheduledStep(
                Step(Action.FREE, [Row(place, next(self._stamps))]), place % len(self._lanes)
            )
        for number, lane in enumerate(self._lanes):
            yield from self._decode(number, lane)
            yield from self._prefill(number, lane)

    def run_ahead(self) -> ScheduledStep | None:
        """A follower: a group's next step, made while the one before is still under way.

        There must be a single lane. Stages take steps in their order. So groups take turns, and
        prompts get no follower to wait behind, or else a stage would idle while work is waiting.
        """
        (lane,) = self._lanes
        busy = [group for group in lane.groups if group.steps]
        if not busy or lane.prefilling or lane.chunked or lane.joining:
            return None
        group = min(busy, key=lambda each: each.steps[-1].step.rows[0].stamp)
        members = group.members
        if group.steps[1:] or group.steps[0].members != tuple((m, m.epoch) for m in members):
            return None
        if len(members) > self._share(lane) or any(map(_may_stop, members)):
            return None
        return self._step(0, members, 1, group)

    def returned(self, scheduled: ScheduledStep) -> dict[Sequence, int]:
        """A step is over, however it went. Returns the rows of the sequences that still want it."""
        rows = {each: i for i, (each, epoch) in enumerate(scheduled.members) if each.epoch == epoch}
        if group := scheduled.group:
            overtook = group.steps[0] is not scheduled
            group.steps.pop(overtook)
            if overtook:
                for each in rows:
                    self.replay(each)
                return {}
        elif scheduled.members:
            self._lanes[scheduled.lane].chunked -= len(scheduled.step.tokens[0])
        return rows

    def append(self, scheduled: ScheduledStep, sequence: Sequence, token: int, now: float) -> bool:
        """Returns whether that was its last token."""
        sequence.tokens.append(token)
        reason: FinishReason | None = "length" if len(sequence.tokens) >= sequence.limit else None
        if token in sequence.end_tokens:
            reason = "stop"
            sequence.tokens.pop()  # a template may end the turn with another
            sequence.cached = len(sequence.tokens)  # whatever a follower adds is written over
        sequence.unread.append((token, reason))
        if reason:
            self._take_out(sequence)
            self._remembered[sequence] = now + REMEMBER
        elif not scheduled.group:
            self._lane(sequence).joining.append(sequence)
        return bool(reason)

    def _decode(self, number: int, lane: _Lane) -> Iterator[ScheduledStep]:
        share, idle = self._share(lane), [group for group in lane.groups if not group.steps]
        for group in idle:
            while len(group.members) > share:
                lane.joining.append(group.members.pop())
        for group in idle:
            while lane.joining and len(group.members) < share:
                group.members.append(lane.joining.popleft())
            if group.members:
                yield self._step(number, group.members, 1, group)

    def _share(self, lane: _Lane) -> int:
        total = len(lane.joining) + sum(len(group.members) for group in lane.groups)
        return math.ceil(total / len(lane.groups))

    def _prefill(self, number: int, lane: _Lane) -> Iterator[ScheduledStep]:
        """A chunk's worth for each worker keeps all busy, and is all that a group waits behind."""
        chunk = self._shaping.chunk
        while lane.prefilling:
            sequence = lane.prefilling[0]
            count = self._shaping.count(len(sequence.tokens) - sequence.cached)
            if lane.chunked + count > chunk * self._grouping.groups:
                return
            lane.chunked += count
            lane.prefilling.rotate(-1)
            if (scheduled := self._step(number, [sequence], count)).yields:
                lane.prefilling.pop()
            yield scheduled

    def _step(
        self, lane: int, members: list[Sequence], count: int, group: _Group | None = None
    ) -> ScheduledStep:
        rows, tokens = [], []
        for each in members:
            stamp = next(self._stamps)
            rows.append(Row(each.place, each.stamp, stamp, each.cached, each.sampling))
            tokens.append(each.tokens[each.cached : each.cached + count] or [NO_TOKEN])
            each.stamp, each.cached = stamp, each.cached + count
        step = self._shaping.step(rows, tokens, group.first if group else 0)
        yields = members[0].cached >= len(members[0].tokens)
        epochs = tuple((each, each.epoch) for each in members)
        scheduled = ScheduledStep(step, lane, epochs, group, yields)
        if group:
            group.steps.append(scheduled)
        return scheduled

    def _resume(self, hurry: bool) -> None:
        ready = [each for each in self._paused if hurry or len(each.unread) <= AHEAD // 2]
        for each in sorted(ready, key=lambda each: each.place < 0):
            if each.place >= 0:
                self._take_out(each)
                self._lane(each).joining.append(each)
            elif self.has_room:
                each.place = self._take_place()
                self.replay(each)

    def _take_place(self) -> int:
        """A free one in the least busy lane, else a finished sequence's, else a paused one's."""
        if not self._free and self._remembered:
            self._forget_oldest()
        elif not self._free:
            self._release(next(each for each in self._paused if each.place >= 0))
        idle = {*self._free, *(each.place for each in (*self._remembered, *self._paused))}
        loads = [0] * len(self._lanes)
        for place in set(range(self._grouping.places)) - idle:
            loads[place % len(loads)] += 1
        place = min(self._free, key=lambda each: (loads[each % len(loads)], each))
        self._free.remove(place)
        self._to_free.discard(place)  # its first step does that
        return place

    def _forget_oldest(self) -> None:
        self._release(oldest := next(iter(self._remembered)))
        del self._remembered[oldest]

    def _release(self, sequence: Sequence) -> None:
        if sequence.place >= 0:
            self._free.append(sequence.place)
            self._to_free.add(sequence.place)
            sequence.place = -1

    def _take_out(self, sequence: Sequence) -> None:
        """Out of whichever line it is in. The last member of a group fills its gap."""
        sequence.epoch, sequence.paused = sequence.epoch + 1, False
        lane = self._lane(sequence)
        for line in lane.prefilling, lane.joining, self._paused:
            if sequence in line:
                line.remove(sequence)
        for members in (group.members for group in lane.groups):
            if sequence in members:
                members[members.index(sequence)] = members[-1]
                members.pop()

    def _lane(self, sequence: Sequence) -> _Lane:
        return self._lanes[sequence.place % len(self._lanes)]


def _may_stop(sequence: Sequence) -> bool:
    """Whether its next token will end it, or may pause it."""
    return len(sequence.tokens) + 1 >= sequence.limit or len(sequence.unread) + 1 >= AHEAD
