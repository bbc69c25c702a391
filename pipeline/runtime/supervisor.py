"""The thread that owns the workers: it starts, hears, replaces, parks and ends them.

    loading --> serving --> draining --> ended
                 ^   |
                 parked

A worker that dies is replaced, while the others stay. Only while a Plan is loaded for the first
time is that the end: of the pipeline or, if the Plan was to take another's place, of that attempt.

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
from dataclasses import dataclass
from typing import Any

from stageline.pipeline.config import Config
from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.crew import Crew, Post
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.linux import wait_your_turn
from stageline.pipeline.runtime.member import Death, Member
from stageline.pipeline.runtime.roster import Roster
from stageline.pipeline.runtime.scheduler import depths
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.ticket import MAX_SLOTS, Hello
from stageline.proto.errors import ConfigError
from stageline.proto.waiting import Bell, Wait, check_timeout

_ON_CPU = "%s runs %d node(s) on the CPU, which `strict: true` would refuse: %s"

log = logging.getLogger(__name__)


class _NotLoaded(Exception):
    pass


@dataclass
class _Swap:
    plan: Plan
    over: bool = False
    failure: str = ""


class Supervisor:
    def __init__(self, plan: Plan, config: Config, resources: ExitStack) -> None:
        """Take `resources` over, to release them once the workers are gone."""
        self._plan = plan  # for all but its files, which are the engine's plan's
        self._config = config
        self._alarm = os.eventfd(0)
        resources.callback(os.close, self._alarm)
        waiting = sum(depths(plan.replica_counts, config.queue.depth, plan.remote))
        count = min(waiting + len(plan.placements), MAX_SLOTS)
        self._slots = [
            resources.enter_context(closing(Slot.create(plan.tensors))) for _ in range(count)
        ]
        self.engine = Engine(plan, config.queue.depth, self._slots, self._alarm, config.crash_dir)
        self.delays_idle_exit: Callable[[], bool] = lambda: False
        self.failure: str | None = None
        self.ended = False
        self.changed = Bell()  # rung when a worker comes or goes, and at the end
        self._loaded = self._restoring = False
        self._swap: _Swap | None = None
        self._on_trial: list[Member] | None = []  # of a new Plan: none works until all have loaded
        self._hellos: list[dict[int, Hello]] = [{} for _ in plan.stages]  # by replica
        self._roster = Roster(plan, config.load_timeout)
        self._resources = resources.pop_all()
        # Workers die with the thread that started them, so this one has to outlive them.
        threading.Thread(target=self._main, name="stageline-supervisor", daemon=True).start()

    @property
    def ready(self) -> bool:
        """Whether new work is accepted, and every stage can do it."""
        return not self.engine.refusal and self._roster.sound

    def wait_until_loaded(self) -> None:
        Wait().until(lambda: self._loaded or self.ended, self.changed)
        if not self._loaded:
            raise ConfigError(self.failure or self.engine.refusal)

    def swap(self, plan: Plan) -> None:
        """Go on with a Plan that differs only in its files. One caller at a time.

        Requests finish with the old one or start with the new, since the pipeline runs empty in
        between. If the new one does not load, the old one is loaded again, and this raises.
        """
        swap = self._swap = _Swap(plan)
        self.settle()
        if not swap.over:
            self.engine.check_open()
        if swap.failure:
            raise ConfigError(swap.failure)

    def settle(self) -> None:
        """Return once no swap is under way. One goes on even if its caller is interrupted."""
        self.engine.wake_supervisor()
        Wait().until(lambda: not self._swap or self.ended, self.changed)

    def stop(self, timeout: float | None = None) -> None:
        """Drain, and return once the workers are gone."""
        default = self._config.shutdown.drain_timeout
        self.engine.drain(default if check_timeout(timeout) is None else timeout or 0)
        Wait().until(lambda: self.ended, self.changed)

    def describe(self) -> dict[str, Any]:
        by_stage = [[hello for _, hello in sorted(own.items())] for own in self._hellos]
        return {
            "name": self._plan.name,
            "inputs": [spec.describe() for spec in self._plan.inputs],
            "outputs": [spec.describe() for spec in self._plan.outputs],
            "stages": [
                {
                    "name": stage.name,
                    "inputs": self._plan.wires(stage),
                    "device": ", ".join(stage.devices),
                    "device_name": _distinct(hello.device_name for hello in hellos),
                    "pids": self._roster.pids(i),
                    "nodes": stage.part.nodes,
                    "cpu_nodes": max(hello.cpu_nodes for hello in hellos),
                    "replay": _distinct(hello.replay for hello in hellos),
                }
                for i, (stage, hellos) in enumerate(zip(self._plan.stages, by_stage, strict=True))
            ],
        }

    def _main(self) -> None:
        wait_your_turn()  # the workers inherit it
        try:
            with self._resources:
                self._run_crew()
                while self._park():
                    self._run_crew()
        finally:
            self.ended = True
            self.changed.ring()

    def _run_crew(self) -> None:
        """Keep every post filled, until the workers are parked or the pipeline ends."""
        timeout, engine = self._config.load_timeout, self.engine
        swap = self._swap if self._swap and engine.detach_if_idle() else None
        if swap:
            self._on_trial = []
            engine.hold(False)
        plan = swap.plan if swap else engine.plan
        with closing(Crew(plan, self._slots, self._alarm, timeout, lambda: engine.warming)) as crew:
            try:
                for post in self._roster.posts:
                    crew.fill(post, trial=engine.samples.get(post.stage) if swap else None)
                self._serve(crew)
            except _NotLoaded as error:
                self._restoring = True
                self._end_swap(str(error))
            except Exception as error:  # whatever it was, nobody may be left waiting
                if not isinstance(error, ConfigError | OSError):
                    log.exception("the supervisor failed")
                self.failure = str(error)
                reason = f"the pipeline has failed: {error}"
                engine.drain(self._config.shutdown.drain_timeout, reason)
                engine.end()
            self._roster.clear()
            self.changed.ring()
            if self._drained():
                engine.end()

    def _serve(self, crew: Crew) -> None:
        engine, shutdown = self.engine, self._config.shutdown
        idle_timeout = shutdown.idle_timeout or math.inf
        while not self._drained():
            if self._swap and self._on_trial is None:
                engine.hold(True)
                if engine.detach_if_idle():
                    return
            idle_deadline = engine.ledger.last_active + idle_timeout
            if time.monotonic() >= idle_deadline:
                if self._parks_when_idle():
                    return
                idle_deadline = time.monotonic() + idle_timeout
            batch_deadline = engine.launch_batches()
            deadline = min(idle_deadline, batch_deadline, engine.drain_deadline)
            for post, worker, event in crew.events(deadline):
                if worker and isinstance(event, list):
                    engine.on_receipts(worker, event)
                elif worker and isinstance(event, Hello):
                    self._welcome(post, worker, event)
                elif isinstance(event, Death):
                    self._replace(crew, post, worker, event.cause)

    def _welcome(self, post: Post, worker: Member, hello: Hello) -> None:
        stage, hellos = self._plan.stages[post.stage], self._hellos[post.stage]
        if hello.cpu_nodes and not any(each.cpu_nodes for each in hellos.values()):
            log.warning(_ON_CPU, stage, hello.cpu_nodes, hello.why_cpu)
        hellos[post.replica] = hello
        if self._roster.fill(post, hello.pid):
            log.info("%s has a new worker", stage)
        if self._on_trial is None:
            self.engine.attach(worker)
        else:
            self._on_trial.append(worker)
            if self._roster.complete:
                for each in self._on_trial:
                    self.engine.attach(each)
                self._loaded, self._on_trial = True, None
                self._end_swap()
        self.changed.ring()

    def _end_swap(self, failure: str = "") -> None:
        if swap := self._swap:
            self.engine.plan = self.engine.plan if failure else swap.plan
            swap.failure, swap.over = failure, True
            self._swap = self._on_trial = None

    def _replace(self, crew: Crew, post: Post, worker: Member | None, cause: str) -> None:
        engine, stage = self.engine, self._plan.stages[post.stage]
        if self._on_trial is not None:
            raise (_NotLoaded if self._loaded else ConfigError)(f"{stage}: {cause}")
        proven = bool(worker and worker.proven)
        delay = self._roster.vacate(post, proven)
        if worker and worker.hello:
            engine.on_death(worker, cause)
        if delay is None:
            cause = f"it cannot be restarted: {cause}"
            self.failure = self.failure or f"{stage}: {cause}"
            log.error("%s: %s", stage, cause)
            engine.give_up(post.stage, cause, self._config.shutdown.drain_timeout)
        else:
            log.warning("%s: %s; restarting it%s", stage, cause, f" in {delay:g} s" * (delay > 0))
            engine.metrics.stages[post.stage].restarts += 1
            # If no run has worked since the last load, the fault may be the stage's and not a
            # request's. The sample tells which.
            crew.fill(post, delay, None if proven else engine.samples.get(post.stage))
        self.changed.ring()

    def _parks_when_idle(self) -> bool:
        """Act on the idle timeout, unless a slow request is all that made it pass."""
        shutdown = self._config.shutdown
        if self.engine.warming or self._swap:
            return False
        if shutdown.on_idle == "park":
            return self.engine.detach_if_idle()
        if not self.engine.busy and not self.delays_idle_exit():
            reason = f"the pipeline stopped after {shutdown.idle_timeout:g} s without a request"
            self.engine.drain(shutdown.drain_timeout, reason)
        return False

    def _park(self) -> bool:
        """Sleep until a request needs the workers again (True) or the pipeline ends (False)."""
        if not (self.engine.refusal or self._swap or self._restoring):
            log.info("parked: the workers start again with the next request")
        alarm = select.poll()
        alarm.register(self._alarm, select.POLLIN)
        while not self._drained():
            if self.engine.busy or self._swap or self._restoring:
                self._restoring = False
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
