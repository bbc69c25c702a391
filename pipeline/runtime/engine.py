"""The stable front of a pipeline: it owns ids, admission and metrics, while instances come and go.

open --drain--> draining --nothing is owed, or time is up--> ending --no instance--> ended
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from prometheus_client import Metric

from stageline.common.errors import (
    ConfigError,
    InputError,
    PipelineFull,
    PipelineStopped,
    Unavailable,
)
from stageline.common.waiting import Bell, Wait, check_timeout
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan, Site
from stageline.pipeline.runtime.admission import AdmissionQueue, Feed
from stageline.pipeline.runtime.description import describe
from stageline.pipeline.runtime.dispatcher import Dispatcher, RuntimeThread
from stageline.pipeline.runtime.failures import FailureLog
from stageline.pipeline.runtime.files import StageFiles
from stageline.pipeline.runtime.generation import Generation, GenerationLoop
from stageline.pipeline.runtime.holding import GENERATES, with_holding
from stageline.pipeline.runtime.instance import Handover, Instance, Rollout
from stageline.pipeline.runtime.metrics import Gauges, Metrics
from stageline.pipeline.runtime.request import Request, Run
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.runtime.sequencer import Sequencer
from stageline.pipeline.runtime.state import StateKeeper
from stageline.pipeline.runtime.supervisor import State, Supervisor
from stageline.pipeline.runtime.tracker import Refusals, RequestTracker, StepTracker
from stageline.pipeline.runtime.version import Outdated, Version
from stageline.pipeline.worker.protocol import Ready

_HAS_STATE = "this pipeline keeps `state`, so a request needs a sequence; call sequence().infer()"
_LATE = "the pipeline was too busy to finish the request in time, and has not accepted it"
_PARKED = "parked: the workers start again with the next request"

log = logging.getLogger(__name__)


class Engine:
    """What callers talk to. Except for `switch`, any thread may call it at any moment."""

    def __init__(self, version: Version, files: StageFiles) -> None:
        """It takes `files` over, and has no instance until `switch` gives it one."""
        self.version, self.files = version, files
        self.refusals = Refusals(self.metrics)
        self.capacity = 0  # how many requests it takes to fill the pipeline
        self.failure: str | None = None
        self.drain_deadline = math.inf
        self.ended = False
        self.refusing = Bell()  # rung when it begins to drain
        self.changed = Bell()  # rung when an instance or a worker comes or goes, and at the end
        self.delays_idle_exit: Callable[[], bool] = lambda: False
        self.on_run: Callable[[Run], None] | None = None  # for each request that is submitted
        self._tracker = RequestTracker(self.metrics)
        self._waiting = AdmissionQueue(self._tracker.open)
        self._rollout = Rollout(
            self._new_instance, self._promoted, self.changed.ring, self._waiting.put_back
        )
        # The version again, and what each stage's workers said when they loaded it.
        self._loaded: tuple[Version, list[list[Ready]]] = version, []
        self._dispatcher = Dispatcher(self._advance, self._crashed)
        self._failures = FailureLog(self._dispatcher.log)
        RuntimeThread("dispatcher", self._main).start()

    @property
    def plan(self) -> Plan:
        return self.version.plan

    @property
    def config(self) -> Config:
        return self.version.config

    @property
    def metrics(self) -> Metrics:
        return self.version.metrics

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
    def versions(self) -> list[Version]:
        """Those whose files are needed."""
        return [self.version, *(each.version for each in self._rollout.retired.copy())]

    def sites_out_for(self, seconds: float) -> set[Site | None]:
        """Those where a stage has been without any worker for so long."""
        current, since = self._rollout.current, time.monotonic() - seconds
        return {
            replicas[0].plan.site
            for replicas in (current.supervisor.stages if current else ())
            if all((each.policy.out_since or math.inf) <= since for each in replicas)
        }

    def touch(self) -> None:
        self._tracker.last_active = time.monotonic()

    def check_open(self) -> None:
        if self.refusal:
            raise PipelineStopped(self.refusal)

    def submit(self, request: Request, version: Version) -> None:
        """Put the request in line. It is accepted once there is room and its inputs are copied.

        `version` is the one that it was made for. After a reload, it is refused as `Outdated`.
        """
        self.vet(request, version)
        if version.warm_up.batching or request.sequence:
            request.inputs = [array.copy() for array in request.inputs]
        self._dispatcher.call_or_post(partial(self._enqueue, request))

    def vet(self, request: Request, version: Version) -> None:
        """Tie the request to a version. Raises InputError if that takes no such request."""
        config, request.version, request.on_run = version.config, version, self.on_run
        if batching := version.warm_up.batching:
            batching.measure(request.inputs)
        elif config.state and not request.sequence:
            raise InputError(_HAS_STATE)
        elif config.state and request.wanted:
            raise InputError("a request in a sequence runs every stage; leave `outputs` out")
        elif config.generate and not isinstance(request, Generation):
            raise InputError(GENERATES)

    def offer(self, feed: Feed) -> None:
        """Have the feed's newest request taken, once that can start. Offer again on any change."""
        self._dispatcher.call_or_post(partial(self._waiting.offer, feed))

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

    def switch(self, version: Version, handover: Handover) -> None:
        """Go on with a new instance, and return once the old one is gone. Raises ConfigError.

        An old one with open sequences stays for those, and is not waited for. While there is no
        instance, requests wait for admission. If the new one fails, the old version goes on. One
        caller at a time, which gets no signals.
        """
        if version.config is not self.config:
            Wait().until(lambda: not self._dispatcher.call(self._has_evacuated), self.changed)
        try:
            new = self._new_instance(version)
        except OSError as error:
            raise Unavailable(f"cannot prepare the stages: {error}") from error
        self._dispatcher.call(partial(self._nominate, new, handover))
        Wait().until(lambda: self._dispatcher.call(lambda: self._rollout.switched), self.changed)
        if self.version is not version or not self._loaded[1]:
            self.check_open()
            raise new.supervisor.error or ConfigError(new.router.failure)

    def describe(self) -> dict[str, Any]:
        (version, ready), current = self._loaded, self._rollout.current
        serving = current.supervisor.stages if current and current.version is version else None
        return describe(version.plan, version.config, ready, serving or [[]] * len(ready))

    def collect(self) -> Iterator[Metric]:
        return self.metrics.collect(self._gauges())

    def _main(self) -> None:
        try:
            self._dispatcher.run(done=self._is_empty)
        finally:
            self.files.close()
            self.ended = True
            self.changed.ring()

    def _is_empty(self) -> bool:
        return bool(self.refusal) and not self._rollout.current and self._rollout.settled

    def _new_instance(self, version: Version) -> Instance:
        plan, config, warm_up = version.plan, version.config, version.warm_up
        shared = self._dispatcher, self._tracker, version.metrics, self._failures
        services, running = Services(config, *shared), with_holding(plan, config)
        sequencer: Sequencer | None = None
        if running is plan:
            router = Router(plan, services)
        else:
            router = Router(running, services._replace(tracker=StepTracker(self.metrics)))
            if plan.decoder:
                sequencer = GenerationLoop(router, services, lambda: warm_up.shaping)
            else:
                sequencer = StateKeeper(plan, router, services)
        hooks = self.files.restore, self.changed.ring
        return Instance(version, router, Supervisor(router, services, warm_up, *hooks), sequencer)

    def _gauges(self) -> Gauges:
        instances = self._rollout.instances
        sequences = sum(each.sequencer.open for each in instances if each.sequencer)
        gauges = Gauges(len(self._tracker.open), Counter(), Counter(), Counter(), sequences)
        for _, router, _, _ in instances:
            for i, stage in enumerate(router.plan.stages):
                gauges.queued[stage.name] += router.scheduler.queued(i)
                gauges.workers.setdefault(stage.name, router.scheduler.workers(i))
                gauges.state_bytes[stage.name] += router.held(i)
        return gauges

    # The methods below run under the dispatcher's lock.

    def _enqueue(self, request: Request) -> None:
        current = self._rollout.current
        if self._tracker.refusal:
            self._tracker.refuse(request)
        elif request.sequence and request.sequence.keeper:
            request.admitted = time.monotonic()
            request.sequence.keeper.admit(request)
        elif self._is_outdated(request):
            self._tracker.refuse(request, Outdated())
        elif current and self._waiting.lets_pass(request, current.intake, now := time.monotonic()):
            self._admit(current, request, now)
        else:
            self._waiting.add(request)

    def _is_outdated(self, request: Request) -> bool:
        """With other cuts, the outputs that it wants may need inputs that it has left behind."""
        if (version := request.version) is self.version:
            return False
        is_partial = request.wanted is not None and not request.accepted
        return is_partial or not version or version.config is not self.config

    def _has_evacuated(self) -> bool:
        """Whether accepted requests wait. Their callers cannot make them again for a reload."""
        return any(each.accepted and each.answer is None for each in self._waiting)

    def _withdraw(self, request: Request) -> None:
        if request in self._waiting:
            was_late = self._waiting.remove(request) and not self.refusal
            self._tracker.refuse(request, PipelineFull(_LATE) if was_late else None)
            if request.accepted:
                self.changed.ring()

    def _cancel(self, request: Request) -> None:
        self._tracker.cancel(request)
        self._withdraw(request)

    def _drain(self, timeout: float, reason: str) -> None:
        self.drain_deadline = min(self.drain_deadline, time.monotonic() + timeout)
        self._tracker.refusal = self.refusal or reason
        for request in [each for each in self._waiting if not each.accepted]:
            self._withdraw(request)
        self._waiting.close()
        self.refusing.ring()

    def _fail(self, failure: str, timeout: float) -> None:
        self.failure = self.failure or failure
        self._drain(timeout, f"the pipeline has failed: {failure}")

    def _crashed(self, error: Exception) -> None:
        self._dispatcher.log(partial(log.error, "the engine failed", exc_info=error))
        self._fail(repr(error), 0)

    def _nominate(self, new: Instance, handover: Handover) -> None:
        if self.refusal:
            new.router.close()
        else:
            self._rollout.nominate(new, handover)

    def _promoted(self, new: Instance) -> None:
        self.version, router, supervisor, _ = new
        ready = [[each.ready for each in own if each.ready] for own in supervisor.stages]
        self._loaded = self.version, ready
        self._tracker.limit = "generate.max_sequences" if self.plan.decoder else "queue.depth"
        for request in [each for each in self._waiting if self._is_outdated(each)]:
            self._waiting.remove(request)
            self._tracker.refuse(request, Outdated("the pipeline has been reloaded"))
        batching = self.version.warm_up.batching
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
        while self._waiting and self._admit_waiting(current, now):
            soonest = intake.advance(now, draining)
        if draining:
            current.supervisor.hurry()
        return min(due, soonest)

    def _admit_waiting(self, current: Instance, now: float) -> bool:
        """Returns whether there was any that could enter."""
        admitted, intake = False, current.intake
        while intake.has_room and (request := self._waiting.take(intake, current.version, now)):
            self._admit(current, request, now)
            admitted = True
        return admitted

    def _admit(self, current: Instance, request: Request, now: float) -> None:
        request.admitted, request.version = now, current.version
        if request.accepted:  # it was evacuated
            self.changed.ring()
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
