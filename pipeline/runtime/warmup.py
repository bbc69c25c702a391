"""The first runs of new workers, which compile their kernels and show that they can serve."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError, StageError
from stageline.common.result import Result
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.graph.signature import Signature
from stageline.pipeline.planner.sample import ADVICE, Sampler
from stageline.pipeline.runtime.replica import Replica
from stageline.pipeline.runtime.rows import check_rows
from stageline.pipeline.worker.handle import one_report_each
from stageline.pipeline.worker.protocol import Report

Stages = Sequence[Sequence[Replica]]

log = logging.getLogger(__name__)


class _Failed(StageError):
    """A stage has failed on these inputs in every replica, so they may be at fault."""


class WarmUp:
    """The sample, and what each stage gets of it."""

    def __init__(self, plan: Plan, config: Config) -> None:
        self.inputs: dict[int, list[Array]] = {}  # by stage, for those that have run them
        self._config = config
        self._sample = Sampler(config.shapes, config.sample).whole(plan.inputs)

    def run(self, plan: Plan, stages: Stages) -> None:
        """Run the sample in every replica, and check what `batching` needs. Raises ConfigError."""
        log.info("warming up")
        config, passed = self._config, dict[int, list[Array]]()
        try:
            self._infer(plan, stages, passed, self._sample)
        except (_Failed, InputError, MemoryError) as error:
            shapes = {name: list(array.shape) for name, array in self._sample.items()}
            problem = f"the warm-up run with {shapes} failed; {ADVICE} ({error})"
            if config.shapes or config.sample or len(passed) < len(self.inputs):
                raise ConfigError(problem) from error
            log.warning("%s", problem)  # the inputs were only our guess
        if config.batching:
            first = [replicas[:1] for replicas in stages]
            check_rows(plan, partial(self._infer, plan, first, {}), self._sample, config)
        self.inputs = passed

    def _infer(
        self, plan: Plan, stages: Stages, passed: dict[int, list[Array]], given: Mapping[str, Array]
    ) -> Result:
        tensors = dict(enumerate(Signature(plan.inputs).check_all(given)))
        for i, (stage, replicas) in enumerate(zip(plan.stages, stages, strict=True)):
            inputs = [tensors[each] for each in stage.reads]
            workers = [replica.try_out(inputs) for replica in replicas]
            reports = [each for _, each in one_report_each(workers, self._config.load_timeout)]
            if failures := [each for each in reports if each.error]:
                raise _error(str(stage), failures, everywhere=len(failures) == len(reports))
            tensors |= zip(stage.writes, replicas[0].outputs(), strict=True)
            passed[i] = inputs
        return Result(
            0, tuple(each.name for each in plan.outputs), [tensors[t] for t in plan.results]
        )


def _error(stage: str, failures: Sequence[Report], everywhere: bool) -> Exception:
    for report in failures:
        if report.outcome in ("unsupported", "unavailable") or not everywhere:
            return report.exception(stage)
    return _Failed(f"{stage}: {failures[0].error}")
