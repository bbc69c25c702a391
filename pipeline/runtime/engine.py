"""The stable front of a pipeline: it owns ids, admission and metrics, while instances come and go.

open --drain--> draining --nothing is owed, or time is up--> ending --no instance--> ended
"""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from stageline.common.errors import ConfigError, InputError, PipelineStopped, Unavailable
from stageline.common.waiting import Bell, Wait, check_timeout
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.generation.tokenizer import Tokenizer
from stageline.pipeline.runtime.admission import AdmissionQueue
from stageline.pipeline.runtime.batcher import check_size
from stageline.pipeline.runtime.description import describe
from stageline.pipeline.runtime.dispatcher import Dispatcher, RuntimeThread
from stageline.pipeline.runtime.failures import FailureLog
from stageline.pipeline.runtime.files import StageFiles
from stageline.pipeline.runtime.generation import Generation, GenerationLoop
from stageline.pipeline.runtime.holding import GENERATES, signature_of, with_holding
from stageline.pipeline.runtime.instance import Instance, Rollout
from stageline.pipeline.runtime.metrics import Gauges, Metrics
from stageline.pipeline.runtime.request import Request, Run
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.runtime.sequencer import Sequencer
from stageline.pipeline.runtime.state import StateKeeper
from stageline.pipeline.runtime.supervisor import State, Supervisor
from stageline.pipeline.runtime.tracker import Refusals, RequestTracker, StepTracker
from stageline.pipeline.runtime.warmup import WarmUp
from stageline.pipeline.worker.protocol import Ready

_HAS_STATE = "this pipeline keeps `state`, so a request needs a sequence; call sequence().infer()"
_PARKED = "parked: the workers start again with the next request"

log = logging.getLogger(__name__)


class Engine:
    """What callers talk to. Except for `switch`, any thread may call it at any moment."""

    def __init__(self, plan: Plan, config: Config, files: StageFiles) -> None:
        """It takes `files` over, and has no instance until `switch` gives it one."""
        self.plan, self.config, self.files = plan, config, files
        self.signature = signature_of(plan)
        self.tokenizer = Tokenizer(plan.text) if plan.text else None
        self.metrics = Metrics(plan.stages, self._gauges)
        self.refusals = Refusals(self.metrics)
        self.capacity = 0  # how many requests it takes to fill the pipeline
        self.failure: str | None = None
        self.drain_deadline = math.inf
        self.ended = False
        self.refusing = Bell()  # rung when it begins to drain
        self.changed = Bell()  # rung when an instance or a worker comes or goes, and at the end
        self.delays_idle_exit: Callable[[], bool] = lambda: False
        self.on_run: Callable[[Run], None] | None = None  # for each request that is submitted
        self._warm_up = WarmUp(plan, config)
        limit = "generate.max_sequences" if plan.decoder else "queue.depth"
        self._tracker = RequestTracker(self.metrics, limit)
        self._waiting = AdmissionQueue()
        grace = config.shutdown.drain_timeout
        self._rollout = Rollout(self._new_instance, self._promoted, self.changed.ring, grace)
        self._ready: list[list[Ready]] = []  # by stage: what the workers said when they loaded
        self._dispatcher = Dispatcher(self._advance, self._crashed)
        failures = FailureLog(self._dispatcher.log)
        self._services = Services(config, self._dispatcher, self._tracker, self.metrics, failures)
        RuntimeThread("dispatcher", self._main).start()

    @property
    def refusal(self) -> str | None:
        """Why no more work is taken."""
        return self._tracker.refusal

    @property
    def ready(self) -> bool:
        """Whether new work is accepted, and every stage can do it."""
        current = self._rollout.current
        return not self.refusal and (current is None or current.supervisor.sound)

    @property
    def busy(self) -> bool:
        return bool(self._tracker.open or self._waiting)

    @property
    def has_sequences(self) -> bool:
        return any(each.has_sequences for each in self._rollout.instances)

    @property
    def plans(self) -> list[Plan]:
        """Those whose files are needed."""
        return [self.plan, *(each.plan for each in self._rollout.retired.copy())]

    def touch(self) -> None:
        self._tracker.last_active = time.monotonic()

    def check_open(self) -> None:
        if self.refusal:
            raise PipelineStopped(self.refusal)

    def submit(self, request: Request) -> None:
        """Put the request in line. It is accepted once there is room and its inputs are copied."""
        if batching := self.config.batching:
            check_size(request.inputs, batching.max_size)
        elif self.config.state and not request.sequence:
            raise InputError(_HAS_STATE)
        elif self.config.generate and not isinstance(request, Generation):
            raise InputError(GENERATES)
        if batching or request.sequence:
            request.inputs = [array.copy() for array in request.inputs]
        request.on_run = self.on_run
        self._dispatcher.call_or_post(partial(self._enqueue, request))

    def withdraw(self, request: Request) -> None:
        """Have it refused, if it is still waiting for room."""
        self._dispatcher.post(partial(self._withdraw, request))

    def cancel(self, request: Request) -> None:
        """Have it refused or answered soon, however far it has come."""
        request.cancelled = True
        self._dispatcher.post(partial(self._cancel, request))

    def drain(self, timeout: float, reason: str = "the pipeline has been stopped") -> None:
        """Have new work refused, and give accepted work `timeout` at most. Does not wait."""
        self._dispatcher.post(partial(self._drain, timeout, reason))

    def stop(self, timeout: float | None = None) -> None:
        """Drain, and return once the workers are gone."""
        default = self.config.shutdown.drain_timeout
        self.drain(default if check_timeout(timeout) is None else timeout or 0)
        if not self._dispatcher.is_caller:
            Wait().until(lambda: self.ended, self.changed)

    def switch(self, plan: Plan, beside: bool) -> None:
        """Go on with a new instance, and return once the old one is gone. Raises ConfigError.

        An old one with open sequences stays for those, and is not waited for.

        Unless it loads `beside` the old one, that ends first, and requests wait for admission. If
        the new one fails, the old Plan goes on. One caller at a time, which gets no signals.
        """
        try:
            new = self._new_instance(plan)
        except OSError as error:
            raise Unavailable(f"cannot prepare the stages: {error}") from error
        self._dispatcher.call(partial(self._nominate, new, beside))
        Wait().until(lambda: self._dispatcher.call(lambda: self._rollout.switched), self.changed)
        if self.plan is not plan or not self._ready:
            self.check_open()
            raise new.supervisor.error or ConfigError(new.router.failure)

    def describe(self) -> dict[str, Any]:
        current = self._rollout.current
        replicas = current.supervisor.stages if current else [[]] * len(self._ready)
        return describe(self.plan, self.config, self._ready, replicas)

    def _main(self) -> None:
        try:
            self._dispatcher.run(done=self._is_empty)
        finally:
            self.files.close()
            self.ended = True
            self.changed.ring()

    def _is_empty(self) -> bool:
        return bool(self.refusal) and not self._rollout.current and self._rollout.settled

    def _new_instance(self, plan: Plan) -> Instance:
        services, running = self._services, with_holding(plan, self.config)
        sequencer: Sequencer | None = None
        if running is plan:
            router = Router(plan, services)
        else:
            router = Router(running, services._replace(tracker=StepTracker(self.metrics)))
            if plan.decoder:
                sequencer = GenerationLoop(router, services, lambda: self._warm_up.shaping)
            else:
                sequencer = StateKeeper(plan, router, services)
        hooks = self.files.restore, self.changed.ring
        return Instance(
            plan, router, Supervisor(router, services, self._warm_up, *hooks), sequencer
        )

    def _gauges(self) -> Gauges:
        instances, stages = self._rollout.instances, range(len(self.plan.stages))
        lines = [each.router.scheduler for each in instances]
        return Gauges(
            len(self._tracker.open),
            [sum(each.queued(i) for each in lines) for i in stages],
            [lines[0].workers(i) if lines else 0 for i in stages],
            [sum(sum(each.router.held[i]) for each in instances) for i in stages],
            sum(each.sequencer.open for each in instances if each.sequencer),
        )

    # The methods below run under the dispatcher's lock.

    def _enqueue(self, request: Request) -> None:
        current = self._rollout.current
        if self._tracker.refusal:
            self._tracker.refuse(request)
        elif request.sequence and request.sequence.keeper:
            request.admitted = time.monotonic()
            request.sequence.keeper.admit(request)
        elif current and not self._waiting and current.intake.has_room:
            self._admit(current, request, time.monotonic())
        else:
            self._waiting[request] = None

    def _withdraw(self, request: Request) -> None:
        if request in self._waiting:
            del self._waiting[request]
            self._tracker.refuse(request)

    def _cancel(self, request: Request) -> None:
        self._withdraw(request)
        self._tracker.cancel(request)

    def _drain(self, timeout: float, reason: str) -> None:
        self.drain_deadline = min(self.drain_deadline, time.monotonic() + timeout)
        self._tracker.refusal = self.refusal or reason
        while self._waiting:
            self._tracker.refuse(self._waiting.take(0))
        self.refusing.ring()

    def _fail(self, failure: str, timeout: float) -> None:
        self.failure = self.failure or failure
        self._drain(timeout, f"the pipeline has failed: {failure}")

    def _crashed(self, error: Exception) -> None:
        self._dispatcher.log(partial(log.error, "the engine failed", exc_info=error))
        self._fail(repr(error), 0)

    def _nominate(self, new: Instance, beside: bool) -> None:
        if self.refusal:
            new.router.close()
        else:
            self._rollout.nominate(new, beside)

    def _promoted(self, new: Instance) -> None:
        plan, router, supervisor, _ = new
        self.plan, self.signature = plan, signature_of(plan)
        self._ready = [[each.ready for each in own if each.ready] for own in supervisor.stages]
        batching = self.config.batching
        self.capacity = len(router.slots) * (batching.max_size if batching else 1)
        self.touch()
        self.changed.ring()

    def _advance(self) -> float:
        """Do all that is due. Returns when more will be, if nothing happens."""
        now, rollout = time.monotonic(), self._rollout
        due = self._check(rollout.current, now) if rollout.current else math.inf
        if draining := bool(self._tracker.refusal):
            due = self._end_if_drained(now)
        if rollout.successor or rollout.retired or not rollout.current:
            due = min(due, rollout.advance(now))
        if not (current := rollout.current):
            return 0 if self._is_empty() else due
        intake = current.intake
        soonest = intake.advance(now, draining)
        while self._waiting and intake.has_room:
            while self._waiting and intake.has_room:
                self._admit(current, self._waiting.take(now), now)
            soonest = intake.advance(now, draining)
        return min(due, soonest)

    def _admit(self, current: Instance, request: Request, now: float) -> None:
        request.admitted = now
        current.intake.admit(request)  # first, so that it is answered even if no thread can start
        if current.supervisor.state is State.PARKED:
            current.supervisor.start(on_trial=False)

    def _check(self, current: Instance, now: float) -> float:
        """Act on a failure, and on the idle timeout. Returns when that can next run out."""
        _, router, supervisor, _ = current
        shutdown = self.config.shutdown
        if supervisor.error:
            self._fail(str(supervisor.error), 0)
        elif router.failure and not self.failure:
            self._fail(router.failure, shutdown.drain_timeout)
        if not shutdown.idle_timeout or self.refusal:
            return math.inf
        if now < (deadline := self._tracker.last_active + shutdown.idle_timeout):
            return deadline
        idle = not (self.busy or current.busy or self._rollout.successor)
        if idle and shutdown.on_idle == "exit" and not self.delays_idle_exit():
            reason = f"the pipeline stopped after {shutdown.idle_timeout:g} s without a request"
            self._drain(shutdown.drain_timeout, reason)
        elif idle and shutdown.on_idle == "park" and supervisor.state is not State.PARKED:
            self._rollout.retire()
            self._dispatcher.log(partial(log.info, _PARKED))
        return now + shutdown.idle_timeout

    def _end_if_drained(self, now: float) -> float:
        if self._tracker.open and now < self.drain_deadline:
            return self.drain_deadline
        for request in self._tracker.open.copy():
            error = PipelineStopped(f"request {request.id} did not finish: {self.refusal}")
            self._tracker.answer(request, error, "error")
        self._rollout.end(self.refusal or "")
        return math.inf
