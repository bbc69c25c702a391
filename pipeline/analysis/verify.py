"""Compares a pipeline with its unsplit model, tensor by tensor."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from stageline.pipeline.calls import infer
from stageline.pipeline.config import Config
from stageline.pipeline.difference import difference, tolerance_for, widened
from stageline.pipeline.plan import Plan
from stageline.pipeline.planning.model import load_model
from stageline.pipeline.planning.planner import make_reference
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.trace import Step, inner_tensors, trace
from stageline.proto.arrays import Array
from stageline.proto.waiting import Wait

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    stage: str | None  # None: an output of the running pipeline
    device: str | None
    tensor: str
    difference: float | None  # None: the tensor is random, and only its type and shape compare
    agrees: bool


@dataclass(frozen=True)
class Verdict:
    tolerance: float  # as widened for the precision of the stages
    comparisons: list[Comparison]  # of each stage's outputs, and then of the pipeline's
    first_wrong: Comparison | None  # which may be a tensor inside a stage


def verify(
    config: Config, engine: Engine, sample: Mapping[str, Array], tolerance: float
) -> Verdict:
    tolerance = widened(tolerance, engine.plan.placements)
    with tempfile.TemporaryDirectory() as folder:
        reference = make_reference(config, Path(folder))
        check = _Check(config, engine.plan, reference, list(sample.values()), tolerance)
        return _judge_all(check, engine, infer(engine, sample, Wait(config.load_timeout)))


def _judge_all(check: "_Check", engine: Engine, result: Iterable[Array]) -> Verdict:
    comparisons, first_wrong = [], None
    for replica in _unlike_replicas(engine.plan):
        for stage, comparison in check.stages(replica):
            if comparison not in comparisons:
                comparisons.append(comparison)
            if not comparison.agrees and not first_wrong:
                first_wrong = check.first_wrong_inside(stage, replica) or comparison
    comparisons += check.outputs(result)
    first_wrong = first_wrong or next((each for each in comparisons if not each.agrees), None)
    return Verdict(check.tolerance, comparisons, first_wrong)


def _unlike_replicas(plan: Plan) -> list[int]:
    """Enough replicas' numbers to have every stage run on each of its devices."""
    devices = [[replica.device for replica in stage.replicas] for stage in plan.stages]
    return sorted({own.index(device) for own in devices for device in own})


def _find_random(reference: Plan) -> list[Callable[[str], bool]]:
    """For each stage, whether a tensor of it may depend on a random operator."""
    tests: list[Callable[[str], bool]] = []
    random: set[int] = set()
    for stage in reference.stages:
        if random.intersection(stage.reads):
            tests.append(lambda name: True)
        else:
            part = stage.part
            values = (
                () if part.function else load_model(part.path, ops=part.ops).graph.random_values()
            )
            tests.append({value.name for value in values}.__contains__)
        random.update(compress(stage.writes, map(tests[-1], stage.part.outputs)))
    return tests


class _Check:
    def __init__(
        self, config: Config, plan: Plan, reference: Plan, inputs: list[Array], tolerance: float
    ) -> None:
        self._plan, self._inputs, self.tolerance = plan, inputs, tolerance
        self._reference = reference
        # For each stage, the stage of the reference that has its model whole.
        groups = [[stage] for stage in config.line] if config.bundle else config.groups
        self._whole = [i for i, group in enumerate(groups) for _ in group]
        crossing: dict[int, list[str]] = {}
        for whole, stage in zip(self._whole, plan.stages, strict=True):
            crossing.setdefault(whole, []).extend(stage.part.outputs)
        self._random = _find_random(self._reference)
        log.info("running the unsplit model")
        self._expected = trace(self._reference, inputs, crossing)

    def stages(self, replica: int) -> Iterator[tuple[int, Comparison]]:
        log.info("running each stage")
        for i, step in enumerate(trace(self._plan, self._inputs, replica=replica)):
            expected = self._expected[self._whole[i]]
            yield from (
                (i, each) for each in self._compare(i, replica, step.outputs, step, expected)
            )

    def first_wrong_inside(self, stage: int, replica: int) -> Comparison | None:
        log.info("looking inside %s", self._plan.stages[stage])
        names = inner_tensors(self._plan.stages[stage].part)
        step = trace(self._plan, self._inputs, {stage: names}, replica)[-1]
        expected = trace(self._reference, self._inputs, {self._whole[stage]: names})[-1]
        comparisons = self._compare(stage, replica, names, step, expected)
        return next((each for each in comparisons if not each.agrees), None)

    def outputs(self, result: Iterable[Array]) -> Iterator[Comparison]:
        """Against a run of the model just as it is, with no inner tensor kept."""
        reference = self._reference
        expected = {
            tensor: (whole, step, name)
            for whole, step in enumerate(trace(reference, self._inputs))
            for tensor, name in zip(reference.stages[whole].writes, step.outputs, strict=True)
        }
        for spec, tensor, array in zip(reference.outputs, reference.results, result, strict=True):
            yield Comparison(None, None, spec.name, *self._judge(array, *expected[tensor]))

    def _compare(
        self, stage: int, replica: int, names: Iterable[str], step: Step, expected: Step
    ) -> Iterator[Comparison]:
        plan = self._plan.stages[stage]
        device = str(plan.replicas[replica % len(plan.replicas)].device)
        for name in names:
            if name in step.outputs and name in expected.outputs:  # cutting adds a few names
                judged = self._judge(step.outputs[name], self._whole[stage], expected, name)
                yield Comparison(plan.name, device, name, *judged)

    def _judge(
        self, actual: Array, whole: int, expected: Step, name: str
    ) -> tuple[float | None, bool]:
        right = expected.outputs[name]
        # That a function is random shows only in two runs that differ.
        if self._random[whole](name) or difference(expected.first[name], right) > tolerance_for(
            right
        ):
            return None, (actual.dtype, actual.ndim) == (right.dtype, right.ndim)
        error = difference(actual, right)
        return error, error <= tolerance_for(right, self.tolerance)
