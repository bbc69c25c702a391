"""The queue in which requests wait for room.

It is first come, first served, until the first in line has used up half of the time in which it
needs its result. From then on the newest goes first. Under lasting overload, a strict order would
admit every request just before its deadline, and finish none of them.

A request that could not finish in time steps aside, or it would make the next ones late too. It is
not refused before its deadline, as the forecast may yet prove wrong.
"""

import math
import time
from bisect import insort
from collections import OrderedDict
from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter
from typing import Protocol

from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.router import Router
from stageline.pipeline.runtime.sequencer import Sequencer
from stageline.pipeline.runtime.version import Version

Intake = Router | Sequencer


class Feed(Protocol):
    """A stream that wants only its newest item run. Its request is made when that can start."""

    @property
    def is_idle(self) -> bool:
        """Whether it has no request under way."""

    def take(self, version: Version) -> Request | None:
        """After None, it has to be offered again."""


class AdmissionQueue:
    """Requests that no instance has, and the feeds that have one to give."""

    def __init__(self, accepted: Collection[Request]) -> None:
        self._accepted = accepted  # and not yet answered
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        self._late: list[Request] = []  # by their deadlines
        self._feeds: dict[Feed, float] = {}  # with the time since when, and in that order
        self._is_closed = False

    def __bool__(self) -> bool:
        return bool(self._waiting or self._late or self._feeds)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._waiting, self._late)

    def __contains__(self, request: Request) -> bool:
        return request in self._waiting or request in self._late

    def lets_pass(self, request: Request, intake: Intake, now: float) -> bool:
        """Whether a new request need not wait at all."""
        is_first = not (self._waiting or self._feeds)
        return is_first and intake.has_room and intake.is_in_time(request, now)

    def add(self, request: Request) -> None:
        self._waiting[request] = None

    def offer(self, feed: Feed) -> None:
        if not self._is_closed:
            self._feeds.setdefault(feed, time.monotonic())

    def close(self) -> None:
        """Take nothing more from feeds."""
        self._is_closed = True
        self._feeds.clear()

    def remove(self, request: Request) -> bool:
        """Returns whether it had stepped aside."""
        if was_late := request not in self._waiting:
            self._late.remove(request)
        else:
            del self._waiting[request]
        return was_late

    def put_back(self, requests: list[Request]) -> None:
        """Those that were accepted, and that their instance has given up."""
        for request in sorted(requests, key=lambda each: -each.id):
            request.spent.clear()  # in stages that the next instance may not have
            self._waiting[request] = None
            self._waiting.move_to_end(request, last=False)

    def take(self, intake: Intake, version: Version, now: float) -> Request | None:
        """The next to enter an intake that has room, if any is to."""
        if self._feeds and (request := self._take_from_feeds(intake, version)):
            return request
        while self._waiting:
            first = next(iter(self._waiting))
            request, _ = self._waiting.popitem(last=(first.arrived + first.deadline) / 2 < now)
            if request.accepted or intake.is_in_time(request, now):
                return request
            insort(self._late, request, key=attrgetter("deadline"))
        if self._late and intake.is_in_time(self._late[-1], now, again=True):
            return self._late.pop()
        return None

    def _take_from_feeds(self, intake: Intake, version: Version) -> Request | None:
        """An item would only grow old in a queue, so a feed waits until its request can start.

        Other requests may never leave it that chance. Among those, one that has nothing under way
        takes its turn as they do.
        """
        first = next(iter(self._waiting), None)
        is_crowded = first or any(each.index is None for each in self._accepted)
        may_start, arrived = not first and intake.hungry, first.arrived if first else math.inf
        for feed, since in list(self._feeds.items()):
            if may_start or (is_crowded and feed.is_idle and since <= arrived):
                del self._feeds[feed]
                if request := feed.take(version):
                    return request
        return None
