"""The first runs of new workers, which compile their kernels and show that they can serve."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError, StageError
from stageline.common.result import Result
from stageline.pipeline.config.keys import Config, GenerateConfig
from stageline.pipeline.core.batching import Batching
from stageline.pipeline.core.difference import TOLERANCE, widened
from stageline.pipeline.core.plan import Plan, StagePlan
from stageline.pipeline.core.state import Decoder
from stageline.pipeline.generation.proof import prove
from stageline.pipeline.generation.scheduler import Shaping
from stageline.pipeline.planner.sample import ADVICE, Sampler
from stageline.pipeline.runtime.holding import first_state
from stageline.pipeline.runtime.replica import Replica
from stageline.pipeline.runtime.rules import RuleFinder
from stageline.pipeline.stages.step import LOGITS, NOTHING, Action, Row, Step
from stageline.pipeline.worker.handle import one_report_each
from stageline.pipeline.worker.protocol import Report

_BUCKET = 64  # tokens

Stages = Sequence[Sequence[Replica]]

log = logging.getLogger(__name__)


class _Failed(StageError):
    """A stage has failed on these inputs in every replica, so they may be at fault."""


class WarmUp:
    """The sample, and what each stage gets of it."""

    def __init__(self, plan: Plan, config: Config, must_pass: bool = False) -> None:
        """Unless it `must_pass`, a sample that was only guessed may fail."""
        self.has_passed, self._must_pass = False, must_pass or config.shapes or config.sample
        self.inputs: dict[int, list[Array]] = {}  # by stage, for those that have run them
        self.shaping = Shaping(0)  # for a decoder, once it has run
        self.batching: Batching | None = None  # likewise: the pipeline's rules, and the stages'
        self.stage_batching: dict[int, Batching] = {}
        self._config, self._decoder, self._state = config, plan.decoder, plan.state
        self._sample = Sampler.of(config).whole(plan.given)
        self._tensors = given = [*self._sample.values()]
        if plan.state:
            self._tensors = [Step(Action.RUN, [Row(0)]).encode(), *given, *first_state(plan, given)]
        elif plan.decoder:
            self._tensors = [Step(Action.RUN, [Row(0)], [[0]], width=1).encode(), NOTHING]

    def run(self, plan: Plan, stages: Stages) -> None:
        """Run the sample in every replica, and check what batches need. Raises ConfigError."""
        log.info("warming up")
        config, passed = self._config, dict[int, list[Array]]()
        try:
            self._infer(plan, stages, passed, self._tensors)
            self.has_passed = True
        except (_Failed, InputError, MemoryError) as error:
            if self._decoder:
                raise ConfigError(f"the model fails on its first token: {error}") from error
            shapes = {name: list(array.shape) for name, array in self._sample.items()}
            problem = f"the warm-up run with {shapes} failed; {ADVICE} ({error})"
            if self._must_pass or len(passed) < len(self.inputs):
                raise ConfigError(problem) from error
            log.warning("%s", problem)  # the inputs were only our guess
        if config.batching or config.stage_batching:
            self._find_rules(plan, [replicas[:1] for replicas in stages], passed)
        if self._decoder and config.generate:
            self.shaping = self._prove(plan, stages, self._decoder, config.generate)
        self.inputs = passed

    def _find_rules(self, plan: Plan, stages: Stages, passed: dict[int, list[Array]]) -> None:
        def run_stage(i: int, inputs: Sequence[Array]) -> list[Array]:
            return self._run_stage(plan.stages[i], stages[i], inputs)

        finder = RuleFinder(plan, self._state, passed, run_stage)
        whole = finder.for_pipeline(
            self._config, self._tensors, lambda given: self._infer(plan, stages, {}, given)
        )
        self.batching, self.stage_batching = whole, finder.for_stages(self._config)

    def _prove(
        self, plan: Plan, stages: Stages, decoder: Decoder, settings: GenerateConfig
    ) -> Shaping:
        def run(step: Step) -> Array:
            return self._infer(plan, stages, {}, [step.encode(), NOTHING])[LOGITS]

        rounding = max(decoder.rounding, widened(TOLERANCE, plan.placements))
        on_gpu = any(each.has_driver for each in plan.placements)
        wanted = Shaping(settings.context(decoder), bucket=_BUCKET if on_gpu else 1)
        try:
            return prove(replace(decoder, rounding=rounding), wanted, settings.max_sequences, run)
        except _Failed as error:
            raise ConfigError(f"the model fails on a prompt: {error}") from error

    def _infer(
        self, plan: Plan, stages: Stages, passed: dict[int, list[Array]], given: Sequence[Array]
    ) -> Result:
        tensors = dict(enumerate(given))
        for i, (stage, replicas) in enumerate(zip(plan.stages, stages, strict=True)):
            inputs = [tensors[each] for each in stage.reads]
            tensors |= zip(stage.writes, self._run_stage(stage, replicas, inputs), strict=True)
            passed[i] = inputs
        return Result(
            0, tuple(each.name for each in plan.outputs), [tensors[t] for t in plan.results]
        )

    def _run_stage(
        self, stage: StagePlan, replicas: Sequence[Replica], inputs: Sequence[Array]
    ) -> list[Array]:
        workers = [replica.try_out(inputs) for replica in replicas]
        reports = [each for _, each in one_report_each(workers, self._config.load_timeout)]
        if failures := [each for each in reports if each.error]:
            raise _error(str(stage), failures, everywhere=len(failures) == len(reports))
        return workers[0].outputs()


def _error(stage: str, failures: Sequence[Report], everywhere: bool) -> Exception:
    for report in failures:
        if report.outcome in ("unsupported", "unavailable") or not everywhere:
            return report.exception(stage)
    return _Failed(f"{stage}: {failures[0].error}")
