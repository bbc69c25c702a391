"""Instances of a pipeline, and how one takes over from another.

    successor --has warmed up--> current --is replaced or parked--> retired --has run empty--> gone

New weights, a reload, parking and the end of a pipeline are all this one change.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.router import Router
from stageline.pipeline.runtime.sequencer import Sequencer
from stageline.pipeline.runtime.supervisor import State, Supervisor
from stageline.pipeline.runtime.version import Version

_REPLACED = (
    "the sequence began with the old weights or model, and expired {:g} s after load_params() or a "
    "reload; start it again, or raise `shutdown.drain_timeout`"
)
_RETRY = 0.25  # seconds, after a shortage has kept an instance from being made


class Handover(NamedTuple):
    """How a successor takes over."""

    beside: bool  # it loads while the current one serves; or that ends first
    expires: bool = True  # old sequences get `drain_timeout` to finish; or as long as they need
    evacuates: bool = False  # it runs the old one's requests again, and so has the same model


class Instance(NamedTuple):
    """One version at work, with requests in its slots and workers in its replicas."""

    version: Version
    router: Router
    supervisor: Supervisor
    sequencer: Sequencer | None

    @property
    def intake(self) -> Router | Sequencer:
        """What admits its requests, and advances them."""
        return self.sequencer or self.router

    @property
    def has_sequences(self) -> bool:
        return bool(self.sequencer and self.sequencer.open)

    @property
    def busy(self) -> bool:
        return self.has_sequences if self.sequencer else self.router.busy


class Rollout:
    """The instances of one pipeline. Its methods need the dispatcher's lock.

    A parked pipeline has a current instance that has not been started. That costs a page for each
    slot, and lets it accept requests at a moment when nothing else can be had.
    """

    def __init__(
        self,
        create: Callable[[Version], Instance],
        promoted: Callable[[Instance], None],
        gone: Callable[[], None],
        take_back: Callable[[list[Request]], None],
    ) -> None:
        self._handover, self._take_back = Handover(beside=False), take_back
        self._evacuating: set[Router] = set()
        self.current: Instance | None = None  # the one that admits requests
        self.successor: Instance | None = None
        self.retired: list[Instance] = []
        self._create, self._promoted, self._gone = create, promoted, gone
        self._version: Version | None = None  # to go on with, until the pipeline ends

    @property
    def settled(self) -> bool:
        return not (self.successor or self.retired)

    @property
    def switched(self) -> bool:
        """Settled, but for old sequences, whose callers may be the ones that wait for this."""
        return not self.successor and all(old.has_sequences for old in self.retired)

    @property
    def instances(self) -> list[Instance]:
        return [*filter(None, [self.current]), *self.retired]

    def nominate(self, successor: Instance, handover: Handover) -> None:
        self.successor, self._handover = successor, handover
        is_parked = self.current and self.current.supervisor.state is State.PARKED
        if is_parked or not handover.beside:
            self._make_way()

    def retire(self) -> None:
        self.retired += filter(None, [self.current])
        self.current = None

    def end(self, reason: str) -> None:
        self.retire()
        for sequencer in filter(None, (old.sequencer for old in self.retired)):
            sequencer.expire(0, reason)
        self._version = None
        if self.successor:
            self.successor.supervisor.stop()

    def advance(self, now: float) -> float:
        """Returns when there will be more to do, if nothing happens."""
        if self.successor:
            self._advance_successor(self.successor)
        due = min((self._drain(old, now) for old in self.retired.copy()), default=math.inf)
        if self._version and not (self.current or self.successor):
            with suppress(OSError):
                self.current = self._create(self._version)
            return min(due, now + _RETRY)
        return due

    def _make_way(self) -> None:
        if self.current and self._handover.evacuates:
            self._evacuating.add(self.current.router)
        self.retire()
        for version, _, _, sequencer in self.retired:
            if sequencer and self._handover.expires:
                grace = version.config.shutdown.drain_timeout
                sequencer.expire(time.monotonic() + grace, _REPLACED.format(grace))

    def _advance_successor(self, new: Instance) -> None:
        state = new.supervisor.state
        if state is State.PARKED and all(
            self._handover.beside and old.has_sequences for old in self.retired
        ):
            new.supervisor.start(on_trial=True)
        elif state is State.RUNNING:
            self._make_way()
            self.current, self.successor, self._version = new, None, new.version
            self._promoted(new)
        elif state in (State.STOPPING, State.ENDED):
            self.retired.append(new)
            self.successor = None

    def _drain(self, old: Instance, now: float) -> float:
        _, router, supervisor, _ = old
        for stage in reversed(range(len(router.plan.stages))) if supervisor.error else ():
            router.give_up(stage, str(supervisor.error))
        if router in self._evacuating:  # each time, since some may still be on their way in
            self._take_back(old.intake.evacuate())
        due = old.intake.advance(now, hurry=True)
        supervisor.hurry()
        if not old.busy and supervisor.state is not State.STOPPING:
            supervisor.stop()
        if supervisor.state is State.ENDED and not router.copying:
            router.close()
            self.retired.remove(old)
            self._evacuating.discard(router)
            self._gone()
            return now  # a successor may have been waiting for this
        return due
