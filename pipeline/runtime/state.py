"""The sequences of a pipeline with `state`.

The stages hold the state. To rebuild it after a loss, the front process keeps a snapshot and the
inputs since. It takes a new snapshot before those outgrow it, so a small state is its own.
"""

import itertools
import math
import time
from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from stageline.common.arrays import Array, size_of
from stageline.common.errors import InputError, PipelineFull, SequenceExpired, StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.runtime.holding import first_state, holder
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.runtime.sequencer import Sequencer, Setbacks
from stageline.pipeline.runtime.version import Version
from stageline.pipeline.stages.step import NOTHING, Action, Row, Step

_SMALL = 16 << 10  # bytes of state that cost less to fetch than a replay would
_MAX_LOG = 128  # requests that a replay may take
_MAX_UNCONFIRMED = 8

CLOSED = "the sequence has been closed; open another with sequence()"
_FULL = "{} sequences are open already; close one, or raise `state.max_sequences`"
_IDLE = (
    "the sequence expired after {:g} s without a request; open another, or raise "
    "`state.idle_timeout`"
)


class Checkpoint(NamedTuple):
    """A sequence's state after one of its requests."""

    snapshot: Sequence[Array] = ()  # none before the first
    log: tuple[Sequence[Array], ...] = ()  # the inputs since
    stamp: int = 0  # of the stages' version, or 0 if they start from the snapshot
    behind: int = 0  # the last so many of the log are missing from that version
    carried: Sequence[Array] = ()  # its tensors that no stage holds


class History:
    """A sequence's checkpoints: the last that its caller has seen, and some that follow from it.

    The reply with one of those may yet arrive or be lost. The caller's next request tells which.
    """

    def __init__(self) -> None:
        self.base = Checkpoint()
        self._base_id = 0
        self._next: dict[int, Checkpoint] = {}  # by request id, oldest first

    def go_on_from(self, id: int | None) -> bool:
        """Make that request's checkpoint the base, or else the latest. False if it is unknown."""
        id = next(reversed(self._next), self._base_id) if id is None else id
        if id in self._next:
            self.base, self._base_id, self._next = self._next[id], id, {}
        return id == self._base_id

    def add(self, id: int, checkpoint: Checkpoint) -> None:
        self._next[id] = checkpoint
        if len(self._next) > _MAX_UNCONFIRMED:
            del self._next[next(iter(self._next))]


@dataclass(eq=False)
class StateSequence:
    """An open sequence. Once it has `ended`, it takes no more requests."""

    version: Version  # which it stays with
    keeper: "StateKeeper | None" = None
    ended: SequenceExpired | None = None
    place: int = 0
    history: History = field(default_factory=History)
    requests: deque[Request] = field(default_factory=deque)  # the first is running
    setbacks: Setbacks = field(default_factory=Setbacks)

    def close(self) -> None:
        """Any thread, at any time. Requests that were accepted still run."""
        self.ended = self.ended or SequenceExpired(CLOSED)
        if self.keeper:
            self.keeper.post(partial(self.keeper.free_if_done, self))


class StateKeeper(Sequencer):
    """A `Sequencer` that runs one request of each sequence at a time."""

    has_room = True  # past `max_sequences` it refuses, as a place may not come free for hours

    def __init__(self, plan: Plan, router: Router, services: Services) -> None:
        super().__init__(router, services)
        assert services.config.state
        self._plan, self._config = plan, services.config.state
        self._names = [spec.name for spec in plan.returned]
        self._held = [holder(plan, each) is not None for each in plan.state]
        self._free = list(range(self._config.max_sequences))
        self._open: set[StateSequence] = set()
        # The open ones that have no request, with when they expire, in that order.
        self._idle: dict[StateSequence, float] = {}
        self._stamps = itertools.count(1)

    @property
    def open(self) -> int:
        return len(self._open)

    def admit(self, request: Request) -> None:
        """The request that a sequence comes with first has no inputs, and only opens it."""
        sequence = request.sequence
        assert sequence
        if not sequence.keeper:
            self._begin(sequence, request)
        elif sequence.ended:
            self._tracker.refuse(request, sequence.ended)
        elif self._tracker.accept(request):
            sequence.requests.append(request)
            if self._idle.pop(sequence, None):
                self._go_on(sequence)

    def evacuate(self) -> list[Request]:
        return []  # a sequence stays with the stages that hold its state

    def free_if_done(self, sequence: StateSequence) -> None:
        """A cancelled step may still be under way, but no later one of its place overtakes it."""
        is_done = sequence.ended and all(each.answer is not None for each in sequence.requests)
        if is_done and sequence in self._open:
            self._open.remove(sequence)
            self._idle.pop(sequence, None)
            sequence.history = History()
            insort(self._free, place := sequence.place)
            self._send_free(Step(Action.FREE, [Row(place, next(self._stamps))]), place)
            self._tracker.last_active = time.monotonic()

    def _begin(self, sequence: StateSequence, request: Request) -> None:
        if not self._free:
            self._tracker.refuse(request, PipelineFull(_FULL.format(self.open)))
            return
        sequence.keeper, sequence.place = self, self._free.pop(0)
        self._open.add(sequence)
        self._go_on(sequence)
        request.on_accept(request)

    def _schedule(self, now: float, hurry: bool) -> float:
        while (due := next(iter(self._idle.values()), math.inf)) <= now:
            self._end(
                next(iter(self._idle)), SequenceExpired(_IDLE.format(self._config.idle_timeout))
            )
        return due

    def _expire_all(self, error: SequenceExpired) -> None:
        for sequence in self._open.copy():
            self._end(sequence, error)

    def _end(self, sequence: StateSequence, error: SequenceExpired) -> None:
        sequence.ended = sequence.ended or error
        while sequence.requests:
            self._fail(sequence.requests.popleft(), error)
        self.free_if_done(sequence)

    def _go_on(self, sequence: StateSequence) -> None:
        """It has no step under way."""
        while sequence.requests and not self._start(sequence, sequence.requests[0]):
            sequence.requests.popleft()
            sequence.setbacks = Setbacks()
        if not sequence.requests:
            self._idle[sequence] = time.monotonic() + self._config.idle_timeout
            self.free_if_done(sequence)

    def _start(self, sequence: StateSequence, request: Request) -> bool:
        """Send the request's step, or first one of a replay. Returns whether it still wants any."""
        if request.answer is not None:
            return False
        if not sequence.history.go_on_from(request.follows):
            self._fail(request, InputError(f"request {request.follows} is not the sequence's last"))
            return False
        past = sequence.history.base
        try:
            past = past._replace(snapshot=past.snapshot or first_state(self._plan, request.inputs))
        except (MemoryError, ValueError) as error:
            self._fail(request, InputError(f"the request's state would be too large: {error}"))
            return False
        inputs = past.log[-past.behind] if past.behind else request.inputs
        logged = sum(map(size_of, past.log)) + size_of(inputs)
        is_due = logged + _SMALL >= size_of(past.snapshot) or len(past.log) >= _MAX_LOG
        action = Action.SHOW if is_due and not past.behind else Action.RUN
        step = Step(action, [Row(sequence.place, past.stamp, next(self._stamps))])
        tensors = [*inputs, *(past.carried if past.stamp else past.snapshot)]
        then, killed = partial(self._finish, sequence, past, step), sequence.setbacks.killed
        self._send(step, sequence.place, tensors, then, request, killed[past.behind])
        return True

    def _finish(
        self, sequence: StateSequence, past: Checkpoint, step: Step, answer: Answer
    ) -> None:
        if sequence not in self._open:
            return
        request, history = sequence.requests[0], sequence.history
        if isinstance(answer, StagelineError):
            if error := sequence.setbacks.verdict(answer):
                self._fail(request, error)
            else:
                history.base = past._replace(stamp=0, behind=len(past.log))
        else:
            outputs, state = answer[: len(self._names)], answer[len(self._names) :]
            carried = [NOTHING if held else a for a, held in zip(state, self._held, strict=True)]
            new = past._replace(stamp=step.rows[0].stamp, carried=carried)
            if past.behind:
                history.base = new._replace(behind=past.behind - 1)
            elif request.answer is None:
                if step.action is Action.SHOW:
                    history.add(request.id, new._replace(snapshot=state, log=()))
                else:
                    history.add(request.id, new._replace(log=(*past.log, request.inputs)))
                self._tracker.answer(request, Result(0, self._names, outputs), "ok")
        self._go_on(sequence)
