"""The thread that owns the workers: it starts them, listens to them, parks them and ends them.

    loading --> serving --> draining --> ended
       ^           |
       +- parked <-+

Ending has one order: refuse new work, drain, fail the rest, end the workers, free the memory.
"""

import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

from stageline.pipeline.config import Config
from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.crew import Crew, Death
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.scheduler import depths
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.runtime.ticket import Hello, Receipt
from stageline.proto.errors import ConfigError
from stageline.proto.waiting import Bell, Wait, check_timeout

MAX_IN_FLIGHT = 256  # each slot takes two of the 1,024 descriptors that a process usually has

_ON_CPU = "%s runs %d node(s) on the CPU, which `strict: true` would refuse: %s"

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, plan: Plan, config: Config, resources: ExitStack) -> None:
        """Take `resources` over, to release them once the workers are gone."""
        self._plan = plan
        self._config = config
        self._alarm = os.eventfd(0)
        resources.callback(os.close, self._alarm)
        replicas = [len(stage.replicas) for stage in plan.stages]
        count = min(sum(depths(replicas, config.queue.depth)) + sum(replicas), MAX_IN_FLIGHT)
        self._slots = [
            resources.enter_context(closing(Slot.create(plan.tensors))) for _ in range(count)
        ]
        self.engine = Engine(plan, config.queue.depth, self._slots, self._alarm)
        self.delays_idle_exit: Callable[[], bool] = lambda: False
        self.failure: str | None = None
        self.ended = False
        self.changed = Bell()  # rung when the stages have loaded, and at the end
        self._hellos: list[list[Hello]] = []  # by stage and replica
        self._pids: list[list[int]] = []
        self._resources = resources.pop_all()
        # Workers die with the thread that started them, so this one has to outlive them.
        threading.Thread(target=self._main, name="stageline-supervisor", daemon=True).start()

    def wait_until_loaded(self) -> None:
        Wait().until(lambda: self._hellos or self.ended, self.changed)
        if not self._hellos:
            raise ConfigError(self.failure or self.engine.refusal)

    def stop(self, timeout: float | None = None) -> None:
        """Drain, and return once the workers are gone."""
        default = self._config.shutdown.drain_timeout
        self.engine.drain(default if check_timeout(timeout) is None else timeout or 0)
        Wait().until(lambda: self.ended, self.changed)

    def describe(self) -> dict[str, Any]:
        pids = self._pids
        return {
            "name": self._plan.name,
            "inputs": [spec.describe() for spec in self._plan.inputs],
            "outputs": [spec.describe() for spec in self._plan.outputs],
            "stages": [
                {
                    "name": stage.name,
                    "device": ", ".join(stage.devices),
                    "device_name": _distinct(hello.device_name for hello in hellos),
                    "pids": list(pids[i]) if pids else [],
                    "nodes": stage.part.nodes,
                    "cpu_nodes": max(hello.cpu_nodes for hello in hellos),
                    "replay": _distinct(hello.replay for hello in hellos),
                }
                for i, (stage, hellos) in enumerate(
                    zip(self._plan.stages, self._hellos, strict=True)
                )
            ],
        }

    def _main(self) -> None:
        try:
            with self._resources:
                self._run_crew()
                while self._park():
                    self._run_crew()
        finally:
            self.ended = True
            self.changed.ring()

    def _run_crew(self) -> None:
        """One life of the workers, until they are parked or the pipeline ends."""
        with closing(Crew(self._alarm)) as crew:
            try:
                if self._load(crew):
                    self._serve(crew)
            except Exception as error:  # whatever it was, nobody may be left waiting
                if not isinstance(error, ConfigError | OSError):
                    log.exception("the supervisor failed")
                self.failure = str(error)
                reason = f"the pipeline has failed: {error}"
                self.engine.drain(self._config.shutdown.drain_timeout, reason)
                self.engine.end()
            self._pids = []
            if self._drained():
                self.engine.end()

    def _load(self, crew: Crew) -> bool:
        """Whether every stage has loaded. If not, the pipeline was stopped meanwhile."""
        stages, timeout = self._plan.stages, self._config.load_timeout
        deadline = time.monotonic() + timeout
        workers = crew.start(self._plan, self._slots)
        while loading := [each for stage in workers for each in stage if each.hello is None]:
            if self._drained():
                return False
            if time.monotonic() >= deadline:
                late = stages[loading[0].stage]
                raise ConfigError(f"{late} did not load in {timeout:g} s; raise `load_timeout`")
            for worker, event in crew.events(min(deadline, self.engine.drain_deadline)):
                if isinstance(event, Death):
                    raise ConfigError(f"{stages[worker.stage]}: {event.cause} while loading")
                assert isinstance(event, Hello)
                if event.error:
                    raise ConfigError(f"{stages[worker.stage]}: {event.error}")
        self._pids = [[each.process.pid for each in stage] for stage in workers]
        self.engine.attach(workers)
        hellos = [[each.hello for each in stage if each.hello] for stage in workers]
        if not self._hellos:
            for stage, own in zip(stages, hellos, strict=True):
                if hello := next((each for each in own if each.cpu_nodes), None):
                    log.warning(_ON_CPU, stage, hello.cpu_nodes, hello.why_cpu)
        self._hellos = hellos
        self.changed.ring()
        return True

    def _serve(self, crew: Crew) -> None:
        engine, shutdown = self.engine, self._config.shutdown
        idle_timeout = shutdown.idle_timeout or math.inf
        while not self._drained():
            idle_deadline = engine.last_active + idle_timeout
            if time.monotonic() >= idle_deadline:
                if self._parks_when_idle():
                    return
                idle_deadline = time.monotonic() + idle_timeout
            batch_deadline = engine.launch_batches()
            deadline = min(idle_deadline, batch_deadline, engine.drain_deadline)
            for worker, event in crew.events(deadline):
                if isinstance(event, Receipt):
                    engine.on_receipt(worker, event)
                elif isinstance(event, Death):
                    stage = self._plan.stages[worker.stage]
                    self.failure = self.failure or f"{stage}: {event.cause}"
                    engine.on_death(worker.stage, event.cause, shutdown.drain_timeout)

    def _parks_when_idle(self) -> bool:
        """Act on the idle timeout, unless a slow request is all that made it pass."""
        shutdown = self._config.shutdown
        if shutdown.on_idle == "park":
            return self.engine.detach_if_idle()
        if not self.engine.busy and not self.delays_idle_exit():
            reason = f"the pipeline stopped after {shutdown.idle_timeout:g} s without a request"
            self.engine.drain(shutdown.drain_timeout, reason)
        return False

    def _park(self) -> bool:
        """Sleep until a request needs the workers again (True) or the pipeline ends (False)."""
        if not self.engine.refusal:
            log.info("parked: the workers start again with the next request")
        alarm = select.poll()
        alarm.register(self._alarm, select.POLLIN)
        while not self._drained():
            if self.engine.busy:
                return True
            alarm.poll()
            os.eventfd_read(self._alarm)
        self.engine.end()
        return False

    def _drained(self) -> bool:
        engine = self.engine
        return bool(engine.refusal) and (
            not engine.busy or time.monotonic() >= engine.drain_deadline
        )


def _distinct(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))
