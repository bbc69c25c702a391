"""The stable front of a pipeline: it owns ids, admission and metrics, while instances come and go.

    open --drain--> draining --> ending --> ended

Requests are admitted to the current instance. Its successor loads beside it, and takes over
between two requests. A retired instance finishes what it has, and then loses its workers and its
memory. Ending retires them all.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from stageline.common.errors import ConfigError, PipelineStopped, Unavailable
from stageline.common.waiting import Bell, Wait, check_timeout
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.graph.signature import Signature
from stageline.pipeline.runtime.admission import AdmissionQueue
from stageline.pipeline.runtime.batcher import check_size
from stageline.pipeline.runtime.dispatcher import Dispatcher, RuntimeThread
from stageline.pipeline.runtime.failures import FailureLog
from stageline.pipeline.runtime.files import StageFiles
from stageline.pipeline.runtime.instance import Instance, Services
from stageline.pipeline.runtime.metrics import Gauges, Metrics
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.supervisor import State, Supervisor
from stageline.pipeline.runtime.tracker import Refusals, RequestTracker
from stageline.pipeline.runtime.warmup import WarmUp
from stageline.pipeline.worker.protocol import Ready

_RETRY = 0.25  # seconds, after a shortage has kept an instance from being made or started

log = logging.getLogger(__name__)


class Engine:
    """What callers talk to. Except for `switch`, any thread may call it at any moment."""

    def __init__(self, plan: Plan, config: Config, files: StageFiles) -> None:
        """It takes `files` over, and has no instance until `switch` gives it one."""
        self.plan, self.files = plan, files
        self.signature = Signature(plan.inputs, plan.stages)
        self.metrics = Metrics(plan.stages, self._gauges)
        self.refusals = Refusals(self.metrics)
        self.capacity = 0  # how many requests it takes to fill the pipeline
        self.failure: str | None = None
        self.drain_deadline = math.inf
        self.ended = False
        self.refusing = Bell()  # rung when it begins to drain
        self.changed = Bell()  # rung when an instance or a worker comes or goes, and at the end
        self.delays_idle_exit: Callable[[], bool] = lambda: False
        self._config = config
        self._warm_up = WarmUp(plan, config)
        self._tracker = RequestTracker(self.metrics)
        self._waiting = AdmissionQueue()
        self._current: Supervisor | None = None
        self._successor: Supervisor | None = None
        self._retired: list[Supervisor] = []
        self._ready: list[list[Ready]] = []  # by stage: what the workers said when they loaded
        self._dispatcher = Dispatcher(self._advance, self._crashed)
        failures = FailureLog(self._dispatcher.offload)
        self._services = Services(config, self._dispatcher, self._tracker, self.metrics, failures)
        RuntimeThread("dispatcher", self._main).start()

    @property
    def refusal(self) -> str | None:
        """Why no more work is taken."""
        return self._tracker.refusal

    @property
    def ready(self) -> bool:
        """Whether new work is accepted, and every stage can do it."""
        current = self._current
        return not self.refusal and (current is None or current.sound)

    @property
    def busy(self) -> bool:
        return bool(self._tracker.open or self._waiting)

    def touch(self) -> None:
        self._tracker.last_active = time.monotonic()

    def check_open(self) -> None:
        if self.refusal:
            raise PipelineStopped(self.refusal)

    def submit(self, request: Request) -> None:
        """Put the request in line. It is accepted once there is room and its inputs are copied."""
        if batching := self._config.batching:
            check_size(request.inputs, batching.max_size)
            request.inputs = [array.copy() for array in request.inputs]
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
        default = self._config.shutdown.drain_timeout
        self.drain(default if check_timeout(timeout) is None else timeout or 0)
        if not self._dispatcher.is_caller:
            Wait().until(lambda: self.ended, self.changed)

    def switch(self, plan: Plan, beside: bool) -> None:
        """Go on with a new instance, and return once the old one is gone. Raises ConfigError.

        Unless it loads `beside` the old one, that ends first, and requests wait for admission. If
        the new one fails, the old Plan goes on. One caller at a time, which gets no signals.
        """
        try:
            new = self._new_instance(plan)
        except OSError as error:
            raise Unavailable(f"cannot prepare the stages: {error}") from error
        self._dispatcher.call(partial(self._nominate, new, beside))
        Wait().until(lambda: self._dispatcher.call(self._is_settled), self.changed)
        if self.plan is not plan or not self._ready:
            self.check_open()
            raise new.error or ConfigError(new.instance.failure)

    def describe(self) -> dict[str, Any]:
        current = self._current
        by_stage = current.stages if current else [[]] * len(self._ready)
        return {
            "name": self.plan.name,
            "inputs": [spec.describe() for spec in self.plan.inputs],
            "outputs": [spec.describe() for spec in self.plan.outputs],
            "stages": [
                {
                    "name": stage.name,
                    "inputs": self.plan.wires(stage),
                    "device": ", ".join(stage.devices),
                    "device_name": _distinct(each.device_name for each in ready),
                    "pids": [each.ready.pid for each in replicas if each.serving and each.ready],
                    "nodes": stage.part.nodes,
                    "cpu_nodes": max(each.cpu_nodes for each in ready),
                    "replay": _distinct(each.replay for each in ready),
                }
                for stage, ready, replicas in zip(
                    self.plan.stages, self._ready, by_stage, strict=True
                )
            ],
        }

    def _main(self) -> None:
        try:
            self._dispatcher.run(done=self._is_empty)
        finally:
            self.files.close()
            self.ended = True
            self.changed.ring()

    def _new_instance(self, plan: Plan) -> Supervisor:
        instance = Instance(plan, self._services)
        return Supervisor(
            instance, self._services, self._warm_up, self.files.restore, self.changed.ring
        )

    def _gauges(self) -> Gauges:
        current, stages = self._current, range(len(self.plan.stages))
        lines = [each.instance.scheduler for each in [current, *self._retired] if each]
        return Gauges(
            len(self._tracker.open),
            [sum(each.queued(i) for each in lines) for i in stages],
            [lines[0].workers(i) if lines else 0 for i in stages],
        )

    # The methods below run under the dispatcher's lock.

    def _enqueue(self, request: Request) -> None:
        if self.refusal or request.cancelled:
            self._tracker.refuse(request)
        else:
            self._waiting.add(request)
            self._admit(time.monotonic())  # or a `withdraw` that follows would come first

    def _withdraw(self, request: Request) -> None:
        if self._waiting.remove(request):
            self._tracker.refuse(request)

    def _cancel(self, request: Request) -> None:
        self._withdraw(request)
        cancelled = PipelineStopped(f"request {request.id} was cancelled")
        self._tracker.answer(request, cancelled, "cancelled")

    def _drain(self, timeout: float, reason: str) -> None:
        self.drain_deadline = min(self.drain_deadline, time.monotonic() + timeout)
        self._tracker.refusal = self.refusal or reason
        while self._waiting:
            self._tracker.refuse(self._waiting.pop(0))
        self.refusing.ring()

    def _fail(self, failure: str, timeout: float) -> None:
        self.failure = self.failure or failure
        self._drain(timeout, f"the pipeline has failed: {failure}")

    def _crashed(self, error: Exception) -> None:
        self._dispatcher.offload(partial(log.error, "the engine failed", exc_info=error))
        self._fail(repr(error), 0)

    def _nominate(self, new: Supervisor, beside: bool) -> None:
        if self.refusal:
            new.instance.close()
            return
        self._successor = new
        if self._current and (not beside or self._current.state is State.PARKED):
            self._retire_current()

    def _retire_current(self) -> None:
        self._retired += filter(None, [self._current])
        self._current = None

    def _advance(self) -> float:
        """Do all that is due. Returns when more will be, if nothing happens."""
        now = time.monotonic()
        due = self._check_current(now)
        if self._successor or self._retired or self.refusal or not self._current:
            due = min(due, self._change_instances(now))
        while current := self._current:
            self._admit(now)
            soonest = min(due, current.instance.advance(now, hurry=bool(self.refusal)))
            if not (self._waiting and current.instance.has_room):
                return soonest
        return due

    def _admit(self, now: float) -> None:
        current = self._current
        while current and self._waiting and current.instance.has_room:
            if current.state is State.PARKED:
                current.start(on_trial=False)
            (request := self._waiting.pop(now)).admitted = now
            current.instance.admit(request)

    def _check_current(self, now: float) -> float:
        """Act on a failure, and on the idle timeout. Returns when that can next run out."""
        current, shutdown = self._current, self._config.shutdown
        if not current:
            return math.inf
        if current.error:
            self._fail(str(current.error), 0)
        elif current.instance.failure and not self.failure:
            self._fail(current.instance.failure, shutdown.drain_timeout)
        if not shutdown.idle_timeout or self.refusal or current.state is State.PARKED:
            return math.inf
        if now < (deadline := self._tracker.last_active + shutdown.idle_timeout):
            return deadline
        if not (self.busy or current.instance.busy or self._successor):
            if shutdown.on_idle == "park":
                self._retire_current()
                parked = "parked: the workers start again with the next request"
                self._dispatcher.offload(partial(log.info, parked))
            elif not self.delays_idle_exit():
                reason = f"the pipeline stopped after {shutdown.idle_timeout:g} s without a request"
                self._drain(shutdown.drain_timeout, reason)
        return now + shutdown.idle_timeout

    def _change_instances(self, now: float) -> float:
        due = math.inf
        if self.refusal and self._tracker.open and now < self.drain_deadline:
            due = self.drain_deadline
        elif self.refusal:
            self._end()
        if self._successor:
            self._advance_successor(self._successor)
        for old in self._retired.copy():
            due = min(due, self._advance_retired(old, now))
        if self._ready and not (self._current or self._successor or self.refusal):
            due = min(due, now + _RETRY)
            with suppress(OSError):  # a parked instance can take requests while none can be had
                self._current = self._new_instance(self.plan)
        return 0 if self._is_empty() else due

    def _advance_successor(self, new: Supervisor) -> None:
        if new.state is State.PARKED and not self._retired:
            new.start(on_trial=True)
        elif new.state is State.RUNNING:
            self._retire_current()
            self._current, self._successor, self.plan = new, None, new.instance.plan
            self._ready = [[each.ready for each in own if each.ready] for own in new.stages]
            batching = self._config.batching
            self.capacity = len(new.instance.slots) * (batching.max_size if batching else 1)
            self.touch()
            self.changed.ring()
        elif new.state in (State.STOPPING, State.ENDED):
            self._retired.append(new)
            self._successor = None

    def _advance_retired(self, old: Supervisor, now: float) -> float:
        due = old.instance.advance(now, hurry=True)
        if old.error:
            old.instance.give_up(len(old.stages) - 1, str(old.error))
        if not old.instance.busy and old.state is not State.STOPPING:
            old.stop()
        if old.state is State.ENDED and not old.instance.copying:
            old.instance.close()
            self._retired.remove(old)
            self.changed.ring()
            return 0  # which may let a successor start
        return due

    def _end(self) -> None:
        for request in self._tracker.open.copy():
            error = PipelineStopped(f"request {request.id} did not finish: {self.refusal}")
            self._tracker.answer(request, error, "error")
        self._retire_current()
        if self._successor:
            self._successor.stop()

    def _is_settled(self) -> bool:
        return not (self._successor or self._retired)

    def _is_empty(self) -> bool:
        return bool(self.refusal) and not (self._current or self._successor or self._retired)


def _distinct(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))
