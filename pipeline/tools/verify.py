"""Compares each stage with ONNX Runtime on the same inputs, and results with the unsplit model.

The reference is given the random draws that the stages made, so that what follows from a draw is
compared too. It is given their dynamic quantization likewise, since one value that is rounded the
other way would grow with each layer. With `state`, the results are those of several requests in one
sequence.
"""

import logging
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array, DType
from stageline.common.errors import StageError
from stageline.common.result import Result
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.difference import (
    ONE_STEP,
    QUANTIZED_TOLERANCE,
    TOLERANCE,
    difference,
    is_comparable,
    quantized_difference,
    tolerance_for,
)
from stageline.pipeline.core.plan import Part, Plan
from stageline.pipeline.graph.graph import name_of, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.types import Specs
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.planner.planner import make_reference
from stageline.pipeline.planner.sample import sample_of
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.probe.trace import StageTask, StageTrace, Tracer, trace
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.tools import exact
from stageline.pipeline.tools.comparison import Comparison, Gap, Tolerance, Verdict, first_wrong
from stageline.pipeline.tools.logits import compare_answers

log = logging.getLogger(__name__)

# These make plausible indices, flags or integers of floats that are all NaN.
_DECIDING = {"ArgMax", "ArgMin", "TopK", "Cast", "Equal"} | {
    f"{order}{equal}" for order in ("Greater", "Less") for equal in ("", "OrEqual")
}

_REQUESTS = 5  # in the sequence of a pipeline with `state`

Reference = Callable[[StageTask], Arrays]


class _Turn(NamedTuple):
    """One request, for the pipeline and for the unsplit model."""

    result: Result
    inputs: list[Array]  # with the state that the unsplit model has come to
    reference: Reference


def verify(
    pipeline: Pipeline, config: Config, sample: Mapping[str, Array], given: float | None
) -> Verdict:
    """`given` is the user's tolerance."""
    plan = pipeline._engine.plan
    rounding = plan.decoder.rounding if plan.decoder else 0
    default = Tolerance(TOLERANCE, rounding, QUANTIZED_TOLERANCE)
    tolerance = default if given is None else Tolerance(given)
    # For each stage, the stage of the reference that has its model whole.
    groups = [[stage] for stage in config.line] if config.bundle else config.groups
    homes = [i for i, group in enumerate(groups) for _ in group]
    with ProbeProcess() as probe, tempfile.TemporaryDirectory() as folder:
        whole = make_reference(config, Path(folder))
        if plan.decoder:
            whole = exact.unrounded_on_gpus(whole, plan, Path(folder))
            return _verify_decoder(pipeline._engine, probe, whole, tolerance)
        turns = list(_take_turns(pipeline, probe, whole, sample))
        check = _Check(probe, plan, turns[-1].inputs, tolerance)
        comparisons, wrong = check.stages()
        comparisons += check.results(turns, whole, homes)
    return Verdict(comparisons, wrong or first_wrong(comparisons))


def _verify_decoder(
    engine: Engine, probe: ProbeProcess, whole: Plan, tolerance: Tolerance
) -> Verdict:
    """Its stages have many outputs, so they are compared only to find which one is at fault."""
    plan = engine.plan
    results = compare_answers(engine, probe, whole, tolerance.on(plan.placements))
    if not first_wrong(results):
        return Verdict(results, None)
    step = list(sample_of(plan, engine.config).values())
    _, wrong = _Check(probe, plan, step, tolerance).stages()
    return Verdict([*filter(None, [wrong]), *results], wrong or first_wrong(results))


def _take_turns(
    pipeline: Pipeline, probe: ProbeProcess, whole: Plan, sample: Mapping[str, Array]
) -> Iterator[_Turn]:
    state, timeout = pipeline._engine.plan.state, pipeline._engine.config.load_timeout
    with pipeline.sequence() if state else nullcontext(pipeline) as caller:
        results = [caller.infer(sample, timeout=timeout) for _ in range(_REQUESTS if state else 1)]
    log.info("running the unsplit model")
    feeds = {**sample, **{each.input: each.zeros(sample) for each in state}}
    for result in results:
        inputs = [feeds[spec.name] for spec in whole.inputs]
        reference = _unsplit(probe, whole, inputs, [{} for _ in whole.stages])
        yield _Turn(result, inputs, reference)
        feeds |= {each.input: reference(tasks.run)[each.output] for each in state}


def _unsplit(
    probe: ProbeProcess, whole: Plan, inputs: Sequence[Array], known: Sequence[Arrays]
) -> Reference:
    @cache
    def reference(task: StageTask) -> Arrays:
        tracer = Tracer(probe, enumerate(inputs))
        for stage, given in zip(whole.stages, known, strict=True):
            tracer.run_stage(stage, any_cpu(), (), given, task)
        outputs = zip(whole.outputs, whole.results, strict=True)
        return {spec.name: tracer.tensors[tensor] for spec, tensor in outputs}

    return reference


def _shows_state(turns: Sequence[_Turn], name: str, tolerance: float) -> bool:
    """Whether this result would be found wrong if the state stayed as it began."""
    first, *later = (turn.reference(tasks.run)[name] for turn in turns)
    return any(difference(first, each) > tolerance_for(each, tolerance) for each in later)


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
        self.roundings: list[str] = []  # what dynamic quantization writes
        self.unrounded: list[str] = []  # what the nodes that it reads from write
        self.rounded: set[str] = set()  # all that depends on it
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
            if rounds := node.op_type == "DynamicQuantizeLinear":
                made = writes(source) if (source := reads(node)[0].producer()) else []
                self.unrounded += [name_of(value) for value in made if value in model.specs]
                self.roundings += map(name_of, writes(node))
            if rounds or not self.rounded.isdisjoint(map(name_of, reads(node))):
                self.rounded.update(map(name_of, writes(node)))

    @property
    def inner(self) -> list[str]:
        """All that a trace has to bring out, in running order."""
        wanted = {*self.watched, *self.unrounded, *self.roundings}
        return [name for name in self.types if name in wanted]

    @property
    def has_float16(self) -> bool:
        return np.dtype(np.float16) in self.types.values()


class _Check:
    """The comparisons of one Plan with the reference, on one sample."""

    def __init__(
        self, probe: ProbeProcess, plan: Plan, inputs: Sequence[Array], tolerance: Tolerance
    ) -> None:
        """The reference runs in `probe`."""
        self._probe, self._plan, self._inputs, self._tolerance = probe, plan, inputs, tolerance
        self._contents = [_Contents(stage.part) for stage in plan.stages]
        # The sample's shapes settle these, so none of them is empty for want of better values.
        self._shapes = {name for stage in plan.stages for name in stage.part.shapes}
        log.info("running each stage")
        inner = {i: contents.inner for i, contents in enumerate(self._contents)}
        self._traces = {each: trace(plan, inputs, inner, each) for each in _unlike_replicas(plan)}

    def stages(self) -> tuple[list[Comparison], Comparison | None]:
        """The comparisons of each stage's outputs, and the first tensor that differs."""
        comparisons: list[Comparison] = []
        blamed = None
        for replica, steps in self._traces.items():
            for stage, step in enumerate(steps):
                own = self.stage(stage, replica, step)
                shown = {*self._contents[stage].watched, *self._plan.stages[stage].part.outputs}
                notable = (c for c in own if not c.agrees or c.tensor in map(_original, shown))
                comparisons += [each for each in notable if each not in comparisons]
                if not blamed and (wrong := first_wrong(own)):
                    blamed = self.first_wrong_inside(stage, replica, step) or wrong
        return comparisons, blamed

    def stage(
        self, index: int, replica: int, step: StageTrace, names: Collection[str] = ()
    ) -> list[Comparison]:
        """The comparisons of `names`, or else of all that the step holds."""
        stage, contents = self._plan.stages[index], self._contents[index]
        log.info("comparing %s", stage)
        placement, draws = stage.replicas[replica % len(stage.replicas)], self._draws(index, step)
        tolerance = self._tolerance.on([placement], contents.has_float16)

        def given(known: Collection[str]) -> Reference:
            @cache
            def reference(task: StageTask) -> Arrays:
                tracer = Tracer(self._probe, zip(stage.reads, step.inputs.values(), strict=True))
                arrays = draws | {name: step.outputs[name] for name in known}
                return tracer.run_stage(stage, any_cpu(), step.outputs, arrays, task).outputs

            return reference

        # One reference rounds the stage's values, and the other goes on from its roundings.
        rounding, reference = given(contents.unrounded), given(contents.roundings)
        comparisons = []
        for name in names or dict.fromkeys([*contents.inner, *step.outputs]):
            # The first run, which captures, counts too, unless it made other draws.
            runs = [step.outputs[name]] if draws else [step.outputs[name], step.first[name]]
            judged: tuple[float | Gap, float]
            if name in draws:
                judged = "random", tolerance
            elif name not in contents.roundings:
                judged = _judge(runs, reference, name, tolerance)
            elif runs[0].dtype.kind == "f":
                judged = _judge(runs, rounding, name, tolerance)
            else:
                judged = quantized_difference(runs[0], rounding(tasks.run)[name]), ONE_STEP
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
        return first_wrong(
            self.stage(index, replica, step, [n for n in names if n in step.outputs])
        )

    def results(
        self, turns: Sequence[_Turn], whole: Plan, homes: Sequence[int]
    ) -> Iterator[Comparison]:
        """The running pipeline's draws and roundings are unknown, so the trace stands in there."""
        plan, steps = self._plan, self._traces[0]
        contents = [_Contents(stage.part) for stage in whole.stages]
        draws = _for_whole(contents, homes, [self._draws(*each) for each in enumerate(steps)])
        own = zip(self._contents, steps, strict=True)
        roundings = _for_whole(
            contents, homes, [{n: s.outputs[n] for n in c.roundings} for c, s in own]
        )
        given = [drawn | rounded for drawn, rounded in zip(draws, roundings, strict=True)]
        guided = _unsplit(self._probe, whole, self._inputs, given)
        tolerance = self._tolerance.on(plan.placements, any(each.has_float16 for each in contents))
        loose = max(tolerance, self._tolerance.quantized)

        places = {spec.name: i for i, spec in enumerate(plan.outputs)}
        kept = [whole.results[places[each.output]] for each in plan.state]
        seeds = [{*own.random, *drawn} for own, drawn in zip(contents, draws, strict=True)]
        random = _following(whole, seeds, kept)
        rounded = _following(whole, [each.rounded for each in contents], kept)
        drawn, traced = _written(whole, draws), _tensors(plan, steps)
        # Bringing inner tensors out may undo a fusion, and so change a rounding.
        plain = [
            _tensors(plan, trace(plan, self._inputs, replica=replica))
            for replica in (self._traces if rounded and not plan.state else ())
        ]
        settled: dict[str, float] = {}
        for name in (spec.name for spec in plan.returned):
            row, tensor = partial(Comparison, None, None, name), whole.results[places[name]]
            ours, last = plan.results[places[name]], turns[-1].result[name]
            if tensor in random:
                if tensor not in drawn:
                    yield row(*_judge([traced[ours]], guided, name, tolerance))
                alike = (last.dtype, last.ndim) == (traced[ours].dtype, traced[ours].ndim)
                yield row("random" if alike else math.inf, tolerance)
            elif tensor in rounded and not plan.state:
                yield row(*_judge([traced[ours]], guided, name, tolerance))
                yield row(min(difference(last, each[ours]) for each in plain), loose, "a request")
            else:
                settled[name] = loose if tensor in rounded else tolerance
                for number, (result, _, reference) in enumerate(turns, 1):
                    of = f"request {number}" if plan.state else None
                    yield row(*_judge([result[name]], reference, name, settled[name]), of)
        if plan.state and settled and not any(_shows_state(turns, *n) for n in settled.items()):
            yield Comparison(None, None, next(iter(settled)), "constant", tolerance, "all requests")

    def _draws(self, index: int, step: StageTrace) -> Arrays:
        if not self._plan.stages[index].part.function:
            return {name: step.outputs[name] for name in self._contents[index].draws}
        return {  # that a function is random shows only in two runs that differ
            name: array
            for name, array in step.outputs.items()
            if difference(step.first[name], array) > tolerance_for(array, TOLERANCE)
        }


def _written(whole: Plan, names: Sequence[Collection[str]]) -> set[int]:
    """The tensors that each stage writes under its `names`."""
    return {
        tensor
        for stage, own in zip(whole.stages, names, strict=True)
        for tensor, name in zip(stage.writes, stage.part.outputs, strict=True)
        if name in own
    }


def _following(whole: Plan, names: Sequence[Collection[str]], state: Collection[int]) -> set[int]:
    """Those tensors, and all that later stages, or later requests, may make of them."""
    found = _written(whole, names)
    for stage in whole.stages:
        if found.intersection(stage.reads):
            found.update(stage.writes)
    return found | set(whole.results) if found.intersection(state) else found


def _tensors(plan: Plan, steps: Sequence[StageTrace]) -> dict[int, Array]:
    return {
        tensor: array
        for stage, step in zip(plan.stages, steps, strict=True)
        for tensor, array in zip(stage.writes, step.outputs.values(), strict=False)
    }


def _for_whole(
    contents: Sequence[_Contents], homes: Sequence[int], stages: Sequence[Arrays]
) -> list[Arrays]:
    """Some arrays of each stage, under the names and types that they have in the unsplit models."""
    found: list[Arrays] = [{} for _ in contents]
    for home, arrays in zip(homes, stages, strict=True):
        types = contents[home].types
        for name, array in arrays.items():
            name = name if name in types else _original(name)
            found[home][name] = array.astype(types.get(name, array.dtype))
    return found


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
        mostly_nan = expected.dtype.kind == "f" and np.isnan(expected).sum() > expected.size / 2
        return error if is_comparable(expected) and not mostly_nan else gap, tolerance
    try:
        true = reference(exact.run)[name]
    except StageError:  # sequences, for one, are beyond it
        return error, tolerance
    ours, theirs = max(difference(actual, true) for actual in runs), difference(expected, true)
    # Whatever is clearly closer to the true value than ONNX Runtime is has done no wrong.
    allowed = theirs / 2 if tolerance < ours and math.isfinite(theirs) else tolerance
    return (ours, allowed) if ours <= allowed and is_comparable(true) else (error, tolerance)
