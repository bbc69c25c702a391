"""Compares each stage with ONNX Runtime on the same inputs, and results with the unsplit model.

The reference is given the random draws that the stages made, so that what follows from a draw is
compared too.
"""

import logging
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np

from stageline.common.arrays import Array, DType
from stageline.common.errors import StageError
from stageline.common.waiting import Wait
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.difference import (
    TOLERANCE,
    difference,
    is_comparable,
    tolerance_for,
    widened,
)
from stageline.pipeline.core.plan import Part, Plan
from stageline.pipeline.graph.graph import name_of, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.types import Specs
from stageline.pipeline.planner.planner import make_reference
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.probe.trace import StageTask, StageTrace, Tracer, trace
from stageline.pipeline.runtime.calls import infer
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.tools import exact

log = logging.getLogger(__name__)

# These make plausible indices, flags or integers of floats that are all NaN.
_DECIDING = {"ArgMax", "ArgMin", "TopK", "Cast", "Equal"} | {
    f"{order}{equal}" for order in ("Greater", "Less") for equal in ("", "OrEqual")
}

Gap = Literal["random", "empty", "not finite"]  # why a tensor's values were not compared
Reference = Callable[[StageTask], Arrays]


@dataclass(frozen=True)
class Comparison:
    """One tensor's difference from the reference."""

    stage: str | None  # None: a result of the whole pipeline
    device: str | None
    tensor: str
    difference: float | Gap
    tolerance: float

    @property
    def agrees(self) -> bool | None:
        """None if it was not compared."""
        return None if isinstance(self.difference, str) else self.difference <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    """The outcome of `verify`."""

    comparisons: list[Comparison]  # of each stage's outputs, and then of the pipeline's
    first_wrong: Comparison | None  # which may be a tensor inside a stage

    @property
    def passed(self) -> bool:
        """A draw has no right value. Any other gap is one that a better sample would close."""
        closable = any(each.difference in ("empty", "not finite") for each in self.comparisons)
        return not (self.first_wrong or closable) and any(each.agrees for each in self.comparisons)


def verify(
    config: Config, engine: Engine, sample: Mapping[str, Array], tolerance: float
) -> Verdict:
    plan = engine.plan
    results = list(infer(engine, sample, Wait(config.load_timeout)))
    # For each stage, the stage of the reference that has its model whole.
    groups = [[stage] for stage in config.line] if config.bundle else config.groups
    homes = [i for i, group in enumerate(groups) for _ in group]
    comparisons, first_wrong = [], None
    with ProbeProcess() as probe, tempfile.TemporaryDirectory() as folder:
        check = _Check(probe, plan, [sample[spec.name] for spec in plan.inputs], tolerance)
        traces = {replica: check.trace(replica) for replica in _unlike_replicas(plan)}
        for replica, steps in traces.items():
            for stage, step in enumerate(steps):
                own = check.stage(stage, replica, step)
                comparisons += [each for each in own if each not in comparisons]
                if not first_wrong and (wrong := _first_wrong(own)):
                    first_wrong = check.first_wrong_inside(stage, replica, step) or wrong
        reference = make_reference(config, Path(folder))
        comparisons += check.results(results, traces[0], reference, homes)
    return Verdict(comparisons, first_wrong or _first_wrong(comparisons))


def _first_wrong(comparisons: Sequence[Comparison]) -> Comparison | None:
    return next((each for each in comparisons if each.agrees is False), None)


def _decided_on(node: ir.Node, specs: Specs) -> list[ir.Value]:
    def is_float(value: ir.Value) -> bool:
        return value in specs and specs[value].dtype.kind == "f"

    decides = node.op_type in _DECIDING and not all(map(is_float, writes(node)))
    return list(filter(is_float, reads(node))) if decides else []


def _original(name: str) -> str:
    """The model's own name for a copy that cutting made, such as `y@float32`."""
    return re.sub(r"@\w+$", "", name)


def _unlike_replicas(plan: Plan) -> list[int]:
    """Enough replicas' numbers to have every stage run on each of its devices."""
    devices = [[replica.device for replica in stage.replicas] for stage in plan.stages]
    return sorted({own.index(device) for own in devices for device in own})


class _Contents:
    """What a part's graph says of its tensors. A function's says nothing."""

    def __init__(self, part: Part) -> None:
        self.types: dict[str, DType] = {}  # of all that it computes, in running order
        self.draws: list[str] = []  # what its random operators write
        self.watched: list[str] = []  # those, and the inner tensors that its outputs would hide
        self.random: set[str] = set()  # all that depends on a draw
        if part.function:
            return
        model = load_model(part.path, ops=part.ops)
        graph = model.graph
        self.types = {spec.name: spec.dtype for spec in model.specs.values()}
        self.random = set(map(name_of, graph.random_values()))
        for node in graph.nodes:
            drawn = writes(node) if replace(graph, nodes=(node,)).random_values() else []
            hidden = reads(node) if drawn else _decided_on(node, model.specs)
            self.draws += [name_of(value) for value in drawn if value in model.specs]
            self.watched += [name_of(v) for v in [*hidden, *drawn] if v and v in model.specs]

    @property
    def has_float16(self) -> bool:
        return np.dtype(np.float16) in self.types.values()


class _Check:
    """The comparisons of one Plan with the reference, on one sample."""

    def __init__(
        self, probe: ProbeProcess, plan: Plan, inputs: Sequence[Array], tolerance: float
    ) -> None:
        """The reference runs in `probe`."""
        self._probe, self._plan, self._inputs, self._tolerance = probe, plan, inputs, tolerance
        self._contents = [_Contents(stage.part) for stage in plan.stages]
        # The sample's shapes settle these, so none of them is empty for want of better values.
        self._shapes = {name for stage in plan.stages for name in stage.part.shapes}

    def trace(self, replica: int) -> list[StageTrace]:
        log.info("running each stage")
        inner = {i: contents.watched for i, contents in enumerate(self._contents)}
        return trace(self._plan, self._inputs, inner, replica)

    def stage(
        self, index: int, replica: int, step: StageTrace, names: Collection[str] = ()
    ) -> list[Comparison]:
        """Of `names`, or else of all that the step holds."""
        stage, contents = self._plan.stages[index], self._contents[index]
        log.info("comparing %s", stage)
        placement, draws = stage.replicas[replica % len(stage.replicas)], self._draws(index, step)
        tolerance = widened(self._tolerance, [placement], contents.has_float16)

        @cache
        def reference(task: StageTask) -> Arrays:
            tracer = Tracer(self._probe, zip(stage.reads, step.inputs.values(), strict=True))
            return tracer.run_stage(stage, any_cpu(), step.outputs, draws, task).outputs

        comparisons = []
        for name in names or dict.fromkeys([*contents.watched, *step.outputs]):
            # The first run, which captures, counts too, unless it made other draws.
            runs = [step.outputs[name]] if draws else [step.outputs[name], step.first[name]]
            judged = (
                ("random", tolerance) if name in draws else _judge(runs, reference, name, tolerance)
            )
            if judged[0] != "empty" or name not in self._shapes:
                where = stage.name, str(placement.device), _original(name)
                comparisons.append(Comparison(*where, *judged))
        return comparisons

    def first_wrong_inside(self, index: int, replica: int, step: StageTrace) -> Comparison | None:
        stage, names = self._plan.stages[index], self._contents[index].types
        if stage.part.function:
            return None
        log.info("looking inside %s", stage)
        placement = stage.replicas[replica % len(stage.replicas)]
        with ProbeProcess() as probe:
            tracer = Tracer(probe, zip(stage.reads, step.inputs.values(), strict=True))
            step = tracer.run_stage(stage, placement, names)
        return _first_wrong(
            self.stage(index, replica, step, [n for n in names if n in step.outputs])
        )

    def results(
        self,
        results: Sequence[Array],
        steps: Sequence[StageTrace],
        whole: Plan,
        homes: Sequence[int],
    ) -> Iterator[Comparison]:
        """The running pipeline makes draws of its own, so there `steps` stand in for it."""
        log.info("running the unsplit model")
        plan, contents = self._plan, [_Contents(stage.part) for stage in whole.stages]
        draws: list[Arrays] = [{} for _ in whole.stages]
        for index, (home, step) in enumerate(zip(homes, steps, strict=True)):
            for name, array in self._draws(index, step).items():
                name = name if name in contents[home].types else _original(name)
                draws[home][name] = array.astype(contents[home].types.get(name, array.dtype))
        has_float16 = any(each.has_float16 for each in contents)
        tolerance = widened(self._tolerance, plan.placements, has_float16)

        @cache
        def reference(task: StageTask) -> Arrays:
            tracer = Tracer(self._probe, enumerate(self._inputs))
            for stage, given in zip(whole.stages, draws, strict=True):
                tracer.run_stage(stage, any_cpu(), (), given, task)
            outputs = zip(whole.outputs, whole.results, strict=True)
            return {spec.name: tracer.tensors[tensor] for spec, tensor in outputs}

        random = _random_tensors(whole, contents, draws)
        traced = {
            tensor: array
            for stage, step in zip(plan.stages, steps, strict=True)
            for tensor, array in zip(stage.writes, step.outputs.values(), strict=False)
        }
        drawn = {
            tensor
            for stage, own in zip(whole.stages, draws, strict=True)
            for tensor, name in zip(stage.writes, stage.part.outputs, strict=True)
            if name in own
        }
        for i, (spec, result) in enumerate(zip(plan.outputs, results, strict=True)):
            row, stand_in = partial(Comparison, None, None, spec.name), traced[plan.results[i]]
            if whole.results[i] not in random:
                yield row(*_judge([result], reference, spec.name, tolerance))
                continue
            if whole.results[i] not in drawn:
                yield row(*_judge([stand_in], reference, spec.name, tolerance))
            alike = (result.dtype, result.ndim) == (stand_in.dtype, stand_in.ndim)
            yield row("random" if alike else math.inf, tolerance)

    def _draws(self, index: int, step: StageTrace) -> Arrays:
        if not self._plan.stages[index].part.function:
            return {name: step.outputs[name] for name in self._contents[index].draws}
        return {  # that a function is random shows only in two runs that differ
            name: array
            for name, array in step.outputs.items()
            if difference(step.first[name], array) > tolerance_for(array, TOLERANCE)
        }


def _random_tensors(
    whole: Plan, contents: Sequence[_Contents], draws: Sequence[Arrays]
) -> set[int]:
    """Those that may depend on a draw."""
    random: set[int] = set()
    for stage, own, drawn in zip(whole.stages, contents, draws, strict=True):
        names = stage.part.outputs if random.intersection(stage.reads) else {*own.random, *drawn}
        random |= {t for t, n in zip(stage.writes, stage.part.outputs, strict=True) if n in names}
    return random


def _judge(
    runs: Sequence[Array], reference: Reference, name: str, tolerance: float
) -> tuple[float | Gap, float]:
    """How far the worst of `runs` is from the reference, and how far it may be."""
    expected = reference(tasks.run)[name]
    tolerance = tolerance_for(expected, tolerance)
    error = max(difference(actual, expected) for actual in runs)
    if error <= tolerance:
        gap: Gap = "not finite" if expected.size else "empty"
        # Where most values are NaN, the others may be only padding.
        hollow = expected.dtype.kind == "f" and np.isnan(expected).sum() > expected.size / 2
        return error if is_comparable(expected) and not hollow else gap, tolerance
    try:
        true = reference(exact.run)[name]
    except StageError:  # sequences, for one, are beyond it
        return error, tolerance
    ours, theirs = max(difference(actual, true) for actual in runs), difference(expected, true)
    # Whatever is clearly closer to the true value than ONNX Runtime is has done no wrong.
    allowed = theirs / 2 if tolerance < ours and math.isfinite(theirs) else tolerance
    return (ours, allowed) if ours <= allowed and is_comparable(true) else (error, tolerance)
