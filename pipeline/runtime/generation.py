"""The loop over a language model's steps. It runs in the events of the dispatcher, on no thread."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from stageline.common.arrays import Array
from stageline.common.errors import SequenceExpired, StageError, StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer
from stageline.pipeline.generation.scheduler import (
    Grouping,
    ScheduledStep,
    Sequence,
    Shaping,
    StepScheduler,
)
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.runtime.sequencer import Sequencer, Setbacks
from stageline.pipeline.stages.step import NO_TOKEN, NOTHING, Action, StateLost, Step

OnLogits = Callable[[Array, Step], None]  # those from which a token was chosen, and their step


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Request):
    """A request for an answer. Its tokens come in `progress.unread`, and its result is empty."""

    progress: Sequence
    on_token: Callable[[], None]  # under the dispatcher's lock
    on_logits: OnLogits | None = None  # likewise; only for it do logits leave the last stage
    loop: "GenerationLoop | None" = None  # once it is accepted
    last_token: float = 0.0  # when that came
    setbacks: Setbacks = field(default_factory=Setbacks)

    def cut_short(self) -> None:
        """Under the lock, since it may be moving to another loop."""
        assert self.loop
        self.loop.cut_short(self)


class GenerationLoop(Sequencer):
    """A `Sequencer` that does what the scheduler of steps decides."""

    def __init__(self, router: Router, services: Services, shaping: Callable[[], Shaping]) -> None:
        """`shaping` is known once the stages have warmed up."""
        super().__init__(router, services)
        assert services.config.generate
        places = services.config.generate.max_sequences
        self._grouping, self._shaping = Grouping.of(router.plan.replica_counts, places), shaping
        self._open: dict[Sequence, Generation] = {}
        self._latest: dict[object, Request] = {}  # each group's last step
        self._errors = self._tracker.errors
        self._soonest = math.inf  # no deadline is before this

    @cached_property
    def _scheduler(self) -> StepScheduler:
        return StepScheduler(self._grouping, self._shaping())

    @property
    def has_room(self) -> bool:
        return self._scheduler.has_room

    @property
    def open(self) -> int:
        return len(self._open)

    def admit(self, request: Request) -> None:
        assert isinstance(request, Generation)
        if request.deadline < request.admitted:
            self._tracker.refuse(request)
        elif self._tracker.accept(request):
            self._soonest = min(self._soonest, request.deadline)
            self._scheduler.admit(sequence := request.progress)
            if not request.loop:
                self._metrics.tokens["prompt"] += len(sequence.tokens) - sequence.cached
            request.loop, self._open[sequence] = self, request

    def evacuate(self) -> list[Request]:
        """Their tokens so far become their prompts."""
        for sequence, generation in (given_up := self._open.copy()).items():
            self._scheduler.remove(sequence)
            generation.progress = replace(sequence, paused=False, place=-1, cached=0, stamp=0)
        self._open.clear()
        return [each for each in given_up.values() if each.answer is None]

    def cut_short(self, generation: Generation) -> None:
        """Its reader has found a stop string."""
        if self._open.pop(generation.progress, None):
            self._scheduler.remove(generation.progress)
        self._tracker.answer(generation, Result(0, (), ()), "ok")

    def _schedule(self, now: float, hurry: bool) -> float:
        if now >= self._soonest:  # a reader that is elsewhere would not notice
            for late in [each for each in self._open.values() if each.deadline <= now]:
                self._tracker.cancel(late)
            deadlines = (each.deadline for each in self._open.values() if each.deadline > now)
            self._soonest = min(deadlines, default=math.inf)
        if self._errors != self._tracker.errors:  # some have failed, or been cancelled
            self._errors = self._tracker.errors
            for generation in [each for each in self._open.values() if each.answer is not None]:
                del self._open[generation.progress]
                self._scheduler.remove(generation.progress)
        for scheduled in self._scheduler.schedule(now, hurry):
            if scheduled.members:
                self._latest[scheduled.group] = self._start(scheduled)
            else:
                self._send_free(scheduled.step, scheduled.lane)
        if self._may_run_ahead and (follower := self._scheduler.run_ahead()):
            leader, group = self._latest[follower.group], follower.group
            self._latest[group] = self._start(follower)
            self._latest[group].leader = leader
        return min(self._scheduler.due, self._soonest)

    @property
    def _may_run_ahead(self) -> bool:
        """A follower has to find its leader in the router, which logits are slow to leave."""
        if not self._router.topology.ring or self._outbox or not self._router.has_room:
            return False
        return not any(each.on_logits for each in self._open.values())

    def _start(self, scheduled: ScheduledStep) -> Request:
        members = [self._open[sequence] for sequence, _ in scheduled.members]
        shows = any(each.on_logits for each in members)
        step = scheduled.step._replace(action=Action.SHOW) if shows else scheduled.step
        killed = {} if members[1:] else members[0].setbacks.killed[step.rows[0].past]
        finish = partial(self._finish, scheduled)
        return self._send(step, scheduled.lane, [NOTHING], finish, members[0], killed)

    def _expire_all(self, error: SequenceExpired) -> None:
        for generation in self._open.values():
            self._fail(generation, error)

    def _finish(self, scheduled: ScheduledStep, answer: Answer) -> None:
        now = time.monotonic()
        for sequence, row in self._scheduler.returned(scheduled).items():
            if (generation := self._open[sequence]).answer is not None:
                continue
            if isinstance(answer, StagelineError):
                self._set_back(generation, answer, alone=len(scheduled.members) == 1)
            elif scheduled.yields:
                if generation.on_logits:
                    generation.on_logits(answer[1][row], scheduled.step)
                self._append(scheduled, generation, int(answer[0][row]), now)

    def _set_back(self, generation: Generation, error: StagelineError, alone: bool) -> None:
        """After a batch has failed, each member's replay tells whether the fault is its own."""
        if final := generation.setbacks.verdict(error if alone else StateLost()):
            self._fail(generation, final)
        else:
            self._scheduler.replay(generation.progress)

    def _append(
        self, scheduled: ScheduledStep, generation: Generation, token: int, now: float
    ) -> None:
        if token == NO_TOKEN:
            last = self._router.plan.stages[-1]
            problem = f"{last}: the logits are not numbers; try a higher precision"
            self._fail(generation, StageError(problem, stage=last.name))
            return
        metrics = self._metrics
        metrics.tokens["generated"] += 1
        histogram = metrics.next_token if generation.last_token else metrics.first_token
        histogram.observe(now - (generation.last_token or generation.arrived))
        generation.last_token, generation.setbacks = now, Setbacks()
        if self._scheduler.append(scheduled, generation.progress, token, now):
            del self._open[generation.progress]
            self._tracker.answer(generation, Result(0, (), ()), "ok")
        generation.on_token()
