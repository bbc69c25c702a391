"""One replica of a stage: a place that holds one worker at a time."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.common.waiting import LONGEST_WAIT
from stageline.pipeline.core.batching import Batching
from stageline.pipeline.core.topology import FEEDBACK
from stageline.pipeline.runtime.restarts import RestartPolicy
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.worker.handle import WorkerHandle, log
from stageline.pipeline.worker.protocol import LogLine, Ready, Report, Task


class Replica:
    """A place that starts a worker, tries it out and has it serve. One thread calls at a time."""

    def __init__(self, router: Router, services: Services, stage: int, number: int) -> None:
        self.stage, self.number, self.plan = stage, number, router.plan.stages[stage]
        self.policy = RestartPolicy(services.config.load_timeout)
        self.worker: WorkerHandle | None = None
        self.ready: Ready | None = None  # of its latest worker
        self.serving = False
        self._is_attached = False  # like `serving`, but under the lock
        self._max_wait = 0.0  # for which its worker may hold a request back
        self._router, self._dispatcher = router, services.dispatcher

    def spawn(self) -> WorkerHandle:
        """Raises OSError. The worker's first report says whether it has loaded."""
        placement = self.plan.replicas[self.number]
        self.worker = self._router.mesh.spawn(self.plan.part, placement, self.stage, self.number)
        self.worker.on_log = self._log
        return self.worker

    def try_out(self, inputs: Sequence[Array]) -> WorkerHandle:
        """The worker's next report says how that went."""
        assert self.worker
        self.worker.try_out(inputs)
        return self.worker

    def describe(self) -> WorkerHandle:
        """The worker's next report has its `Ready` again."""
        assert self.worker
        self.worker.try_out([], Task.DESCRIBE)
        return self.worker

    def batch_by(self, rules: Batching) -> WorkerHandle:
        """Send the worker its rules. Its next report says whether it has taken them."""
        assert self.worker
        self._max_wait = rules.max_wait
        self.worker.try_out([rules.encode()], Task.BATCH)
        return self.worker

    def attach(self) -> None:
        """Have the worker take requests."""
        worker = self.worker
        assert worker
        worker.clear()
        self.serving = True
        self._dispatcher.call(partial(self._attach, worker))

    def hurry(self, rules: Batching) -> None:
        """Have a worker that serves wait for company no more. This alone needs the lock."""
        if self._is_attached and self._max_wait:
            self.batch_by(replace(rules, max_wait=0))
            self._router.excuse(self.stage, self.number)

    def serve(self) -> Report:
        """Wait for the worker's end, and kill it if it hangs. Raises if it survives that."""
        worker = self.worker
        assert worker
        patience = self.plan.timeout
        while not worker.silent.wait(min(patience, LONGEST_WAIT)):
            if (patience := self._dispatcher.call(partial(self._until_hung, worker))) <= 0:
                worker.kill(self._explain_hang())
                break
        death = worker.finish()
        detached = self._dispatcher.call(partial(self._detach, worker, death))
        self.serving = False
        if not detached:
            raise ConfigError(f"{self.plan}: {death.error}")
        self.policy.died(now := time.monotonic(), now - worker.born, worker.has_run)
        return death

    def close(self) -> None:
        """End the worker, if there is one."""
        if worker := self._dispatcher.call(self._let_go):
            worker.close()

    def _log(self, report: Report) -> None:
        level, text = LogLine.read(report)
        if log.isEnabledFor(level):
            self._dispatcher.log(partial(log.log, level, "%s: %s", self.plan, text))

    def _explain_hang(self) -> str:
        """A worker's time includes the way of its inputs from another host."""
        stages, awaited = self._router.plan.stages, self._router.topology.awaits[self.stage]
        origins = dict.fromkeys(stages[each].site for each in awaited if each != FEEDBACK)
        links = (f", or the link from {each} to {self.plan.site} is that slow" for each in origins)
        return f"its worker hung past the `timeout` of {self.plan.timeout:g} s{''.join(links)}"

    def _let_go(self) -> WorkerHandle | None:
        """Under the lock, so that nobody dismisses it while its sockets close."""
        worker, self.worker = self.worker, None
        return worker

    def _attach(self, worker: WorkerHandle) -> None:
        self._dispatcher.watch(worker.reports, partial(self._hear, worker))
        self._router.attach(self.stage, self.number)
        self._is_attached = True

    def _hear(self, worker: WorkerHandle) -> bool:
        self._router.on_reports(self.stage, self.number, reports := worker.receive())
        if not reports and worker.silent.is_set():
            self._dispatcher.unwatch(worker.reports)
        return not worker.is_drained

    def _until_hung(self, worker: WorkerHandle) -> float:
        """The seconds until it can count as hung."""
        self._hear(worker)  # it is not to blame if this process has stood still
        waited = self._router.waited(self.stage, self.number, time.monotonic())
        return self.plan.timeout + self._max_wait - waited

    def _detach(self, worker: WorkerHandle, death: Report) -> bool:
        """Unless it lives on, and so may still write to its slots."""
        while self._hear(worker):
            pass
        self._dispatcher.unwatch(worker.reports)
        self._is_attached = False
        if gone := not worker.alive:
            self._router.detach(self.stage, self.number, death, worker.born)
        return gone
