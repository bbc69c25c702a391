"""Keeps a worker in each replica of one instance. All that is slow about that has its own thread.

    parked --start--> loading --> running --stop--> stopping --> ended

Workers die with the thread that started them, so each of these threads outlives its workers.
"""

import logging
import threading
import time
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.runtime.dispatcher import RuntimeThread
from stageline.pipeline.runtime.replica import Replica
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.runtime.warmup import WarmUp
from stageline.pipeline.worker.handle import WorkerHandle, one_report_each
from stageline.pipeline.worker.linux import wait_your_turn
from stageline.pipeline.worker.protocol import Ready, Report

_ON_CPU = "%s runs %d node(s) on the CPU, which `strict: true` would refuse: %s"
_SHORTAGES = OSError, MemoryError, RuntimeError  # the last is for a thread that cannot be had

log = logging.getLogger(__name__)


class State(Enum):
    """Where an instance's workers are in their life."""

    PARKED = auto()
    LOADING = auto()
    RUNNING = auto()
    STOPPING = auto()
    ENDED = auto()


class Supervisor:
    """The workers of one instance. `start`, `hurry` and `stop` need the lock, and do not wait."""

    def __init__(
        self,
        router: Router,
        services: Services,
        warm_up: WarmUp,
        prepare: Callable[[], None],
        changed: Callable[[], None],
    ) -> None:
        """`prepare` is called before a worker starts, and `changed` when one comes or goes."""
        self._router = router
        self.state = State.PARKED
        self.error: ConfigError | None = None  # why the instance cannot serve at all
        self.stages = [
            [Replica(router, services, i, number) for number in range(count)]
            for i, count in enumerate(router.plan.replica_counts)
        ]
        self._replicas = [replica for replicas in self.stages for replica in replicas]
        self._services, self._warm_up = services, warm_up
        self._prepare, self._changed = prepare, changed
        self._stopping = threading.Event()
        router.batch_by(warm_up.batching)  # which is known, if it is to start with no trial

    @property
    def sound(self) -> bool:
        """Whether no stage has lost all of its workers. Parked ones are not lost."""
        return all(any(each.policy.out_since is None for each in own) for own in self.stages)

    def start(self, on_trial: bool) -> None:
        """`on_trial`, all workers have to load and warm up at one attempt, before any serves."""
        RuntimeThread("supervisor", partial(self._main, on_trial)).start()
        self.state = State.LOADING if on_trial else State.RUNNING

    def stop(self) -> None:
        if self.state is State.PARKED:
            self.state = State.ENDED
        elif self.state is not State.ENDED:
            self.state = State.STOPPING
            self._stopping.set()
            for worker in [replica.worker for replica in self._replicas]:
                if worker:
                    worker.dismiss()

    def hurry(self) -> None:
        """No more requests are coming, so no stage is to wait for them."""
        for stage, rules in self._warm_up.stage_batching.items():
            for replica in self.stages[stage]:
                replica.hurry(rules)

    def _main(self, on_trial: bool) -> None:
        wait_your_turn()  # the workers inherit it
        threads = []
        try:
            if on_trial:
                self._load_all()
            for replica in self._replicas:
                (thread := RuntimeThread("replica", partial(self._keep, replica))).start()
                threads.append(thread)
            self._move(State.LOADING, State.RUNNING)
        except Exception as error:
            self._fail(error)
        for thread in threads:
            thread.join()
        self._stopping.wait()
        for replica in self._replicas:
            replica.close()
        self._move(State.STOPPING, State.ENDED)

    def _load_all(self) -> None:
        try:
            by_worker = {self._spawn(replica): replica for replica in self._replicas}
        except _SHORTAGES as error:
            raise Unavailable(f"a worker cannot be started: {error}") from error
        for worker, report in one_report_each(by_worker, self._services.config.load_timeout):
            replica = by_worker[worker]
            if report.error:
                raise report.exception(replica.plan)
            replica.ready = Ready.read(report)
        self._warm_up.run(self._router.plan, self.stages)
        self._warn_of_cpu_nodes()
        self._services.dispatcher.call(partial(self._router.batch_by, self._warm_up.batching))
        for replica in self._replicas:
            if problem := self._send_rules(replica):
                raise problem.exception(replica.plan)
            replica.attach()

    def _warn_of_cpu_nodes(self) -> None:
        for replica in (each for each in self._replicas if each.plan.replicas[0].provider):
            if (report := replica.describe().next_report(self._services.config.load_timeout)).error:
                raise report.exception(replica.plan)
            replica.ready = Ready.read(report)
        for replica, *others in self.stages:
            own = (each.ready for each in (replica, *others) if each.ready)
            if (ready := max(own, key=lambda each: each.cpu_nodes)).cpu_nodes:
                log.warning(_ON_CPU, replica.plan, ready.cpu_nodes, ready.why_cpu)

    def _keep(self, replica: Replica) -> None:
        """One replica's thread: have its worker serve, and start another whenever that is gone."""
        try:
            doubted = False
            while replica.serving or not self._stopping.is_set():
                if replica.serving or not (loss := self._load(replica, doubted)):
                    loss = replica.serve()
                    assert replica.worker
                    doubted = not replica.worker.has_run
                replica.close()
                if self._stopping.is_set() or not self._may_restart(replica, loss):
                    break
                self._stopping.wait(replica.policy.delay)
        except Exception as error:
            self._fail(error)
            replica.close()

    def _load(self, replica: Replica, doubted: bool) -> Report | None:
        """Returns what went wrong, if anything.

        If the last worker never came through a run, the fault may be the stage's and not a
        request's. The sample tells which.
        """
        timeout = self._services.config.load_timeout
        sample = self._warm_up.inputs.get(replica.stage)
        try:
            report = loaded = (worker := self._spawn(replica)).next_report(timeout)
            if doubted and sample is not None and not loaded.error:
                report = replica.try_out(sample).next_report(timeout)
                worker.has_run = False
            if not report.error and (problem := self._send_rules(replica)):
                report = problem
        except _SHORTAGES as error:
            report = Report(0, "unavailable", error=f"its worker cannot be started: {error}")
        if report.error:
            replica.policy.failed_to_load(time.monotonic(), report.outcome == "unavailable")
            return report
        if replica.policy.out_since:
            log.info("%s has a new worker", replica.plan)
        replica.ready = Ready.read(loaded)
        replica.attach()
        replica.policy.loaded()
        self._changed()
        return None

    def _send_rules(self, replica: Replica) -> Report | None:
        """Give a new worker its stage's rules for batches. Returns what went wrong, if anything."""
        if not (rules := self._warm_up.stage_batching.get(replica.stage)):
            return None
        report = replica.batch_by(rules).next_report(self._services.config.load_timeout)
        return report if report.error else None

    def _spawn(self, replica: Replica) -> WorkerHandle:
        self._prepare()
        worker = replica.spawn()
        if self._stopping.is_set():  # `stop` may have missed it
            worker.dismiss()
        return worker

    def _may_restart(self, replica: Replica, loss: Report) -> bool:
        """While one of a stage's replicas serves, the others are tried for ever."""
        now, stage = time.monotonic(), replica.stage
        if hopeless := all(each.policy.is_hopeless(now) for each in self.stages[stage]):
            cause = f"it cannot be restarted: {loss.error}"
            self._services.dispatcher.call(partial(self._router.give_up, stage, cause))
            log.error("%s: %s", replica.plan, cause)
        else:
            self._services.dispatcher.call(self._services.metrics.stages[stage].count_restart)
            when = f" in {replica.policy.delay:g} s" if replica.policy.delay else ""
            log.warning("%s: %s; restarting it%s", replica.plan, loss.error, when)
        self._changed()
        return not hopeless

    def _fail(self, error: Exception) -> None:
        """Whatever it was, nobody may be left waiting."""
        if not isinstance(error, ConfigError):
            log.error("the supervisor failed", exc_info=error)
            error = ConfigError(str(error))
        self.error = self.error or error
        self._services.dispatcher.call(self.stop)

    def _move(self, before: State, after: State) -> None:
        def move() -> None:
            self.state = after if self.state is before else self.state

        self._services.dispatcher.call(move)
        self._changed()
