"""The sequences of a pipeline with `state`.

The stages hold the state. To rebuild it after a loss, the front process keeps a snapshot and the
inputs since. It takes a new snapshot before those outgrow it, so a small state is its own.
"""

import itertools
import math
import time
from bisect import insort
from collections import deque
from collections.abc import Sequence as Arrays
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
from stageline.pipeline.runtime.sequencer import Sequencer, gives_up
from stageline.pipeline.stages.step import NOTHING, Action, Row, Step

_SMALL = 16 << 10  # bytes of state that cost less to fetch than a replay would
_MAX_LOG = 128  # requests that a replay may take
_MAX_UNCONFIRMED = 8

CLOSED = "the sequence has been closed; open another with sequence()"


class Checkpoint(NamedTuple):
    """A sequence's state after one of its requests."""

    snapshot: Arrays[Array] = ()  # none before the first
    log: tuple[Arrays[Array], ...] = ()  # the inputs since
    stamp: int = 0  # of the stages' version, or 0 if they start from the snapshot
    behind: int = 0  # the last so many of the log are missing from that version
    carried: Arrays[Array] = ()  # its tensors that no stage holds


@dataclass(eq=False)
class Sequence:
    """An open sequence. Once it has `ended`, it takes no more requests."""

    keeper: "StateKeeper | None" = None
    ended: SequenceExpired | None = None
    place: int = 0
    # By request id: the last that the caller is known to have seen, and those that follow from it.
    checkpoints: dict[int, Checkpoint] = field(default_factory=lambda: {0: Checkpoint()})
    requests: deque[Request] = field(default_factory=deque)  # the first is running
    setbacks: int = 0

    def close(self) -> None:
        """Any thread, at any time. Requests that were accepted still run."""
        self.ended = self.ended or SequenceExpired(CLOSED)
        if self.keeper:
            self.keeper.post(partial(self.keeper.go_on, self))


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
        self._idle: dict[Sequence, float] = {}  # each with when it expires; soonest first
        self._running: set[Sequence] = set()
        self._stamps = itertools.count(1)

    @property
    def open(self) -> int:
        return len(self._idle) + len(self._running)

    def admit(self, request: Request) -> None:
        """The request that a sequence comes with first has no inputs, and only opens it."""
        sequence = request.sequence
        assert sequence
        if not sequence.keeper:
            self._open(sequence, request)
        elif sequence.ended:
            self._tracker.refuse(request, sequence.ended)
        elif self._tracker.accept(request):
            sequence.requests.append(request)
            self.go_on(sequence)

    def go_on(self, sequence: Sequence) -> None:
        """If it is idle: start its next request, or free it if it has ended."""
        if self._idle.pop(sequence, None) is None:
            return
        while sequence.requests and not self._start(sequence, sequence.requests[0]):
            sequence.requests.popleft()
        if sequence.requests:
            self._running.add(sequence)
        elif sequence.ended:
            sequence.checkpoints.clear()
            insort(self._free, sequence.place)
            blanks = [NOTHING] * len(self._plan.inputs)
            self._send(Step(Action.FREE, [Row(sequence.place)]), sequence.place, blanks)
            self._tracker.last_active = time.monotonic()
        else:
            self._idle[sequence] = time.monotonic() + self._config.idle_timeout

    def _open(self, sequence: Sequence, request: Request) -> None:
        if not self._free:
            full = (
                f"{self.open} sequences are open already; close one, or raise `state.max_sequences`"
            )
            self._tracker.refuse(request, PipelineFull(full))
            return
        sequence.keeper, sequence.place = self, self._free.pop(0)
        self._idle[sequence] = 0
        self.go_on(sequence)
        request.on_accept(request)

    def _schedule(self, now: float, hurry: bool) -> float:
        while (due := next(iter(self._idle.values()), math.inf)) <= now:
            sequence = next(iter(self._idle))
            sequence.ended = sequence.ended or SequenceExpired(
                f"the sequence expired after {self._config.idle_timeout:g} s without a request; "
                "open another, or raise `state.idle_timeout`"
            )
            self.go_on(sequence)
        return due

    def _expire_all(self, error: SequenceExpired) -> None:
        for sequence in [*self._idle, *self._running]:
            sequence.ended = sequence.ended or error
            sequence.checkpoints.clear()
            while sequence.requests:
                self._fail(sequence.requests.popleft(), error)
        self._idle.clear()
        self._running.clear()

    def _start(self, sequence: Sequence, request: Request) -> bool:
        """Send the request's step, or first one of a replay. Returns whether it still wants any."""
        if request.answer is not None:
            return False
        known = sequence.checkpoints
        follows = next(reversed(known)) if request.follows is None else request.follows
        if follows not in known:
            self._fail(request, InputError(f"request {follows} is not the sequence's last"))
            return False
        if follows != next(iter(known)):
            sequence.checkpoints = {follows: known[follows]}
        past = known[follows]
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
        then = partial(self._finish, sequence, past, step)
        self._send(step, sequence.place, tensors, then, request.on_run, request.id)
        return True

    def _finish(self, sequence: Sequence, past: Checkpoint, step: Step, answer: Answer) -> None:
        if sequence not in self._running:
            return
        request, known = sequence.requests[0], sequence.checkpoints
        base = next(iter(known))
        if isinstance(answer, StagelineError):
            sequence.setbacks += 1
            if error := gives_up(answer, sequence.setbacks):
                self._fail(request, error)
            else:
                known[base] = past._replace(stamp=0, behind=len(past.log))
        else:
            outputs, state = answer[: len(self._names)], answer[len(self._names) :]
            carried = [NOTHING if held else a for a, held in zip(state, self._held, strict=True)]
            new = past._replace(stamp=step.rows[0].stamp, carried=carried)
            if past.behind:
                known[base] = new._replace(behind=past.behind - 1)
            elif request.answer is None:
                if step.action is Action.SHOW:
                    known[request.id] = new._replace(snapshot=state, log=())
                else:
                    known[request.id] = new._replace(log=(*past.log, request.inputs))
                if len(known) > _MAX_UNCONFIRMED:
                    del known[[*known][1]]
                self._tracker.answer(request, Result(0, self._names, outputs), "ok")
        if request.answer is not None:
            sequence.setbacks = 0
        self._running.remove(sequence)
        self._idle[sequence] = 0
        self.go_on(sequence)
