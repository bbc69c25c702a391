"""The verdict on a whole model, or on all the stages of a Plan."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stageline.common.arrays import CODES, Array
from stageline.common.errors import StageError
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.graph.coupling.finding import Finding, Rows, worst
from stageline.pipeline.graph.coupling.shapes import Known
from stageline.pipeline.graph.coupling.tensor import BatchTensor
from stageline.pipeline.graph.coupling.walk import Walk
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.probe.trace import trace

Counts = tuple[int, int]


def judge_model(
    path: Path, sample: Mapping[str, Array], max_rows: int, specs: Sequence[TensorSpec] = ()
) -> Finding:
    """Only the types and shapes of the sample's rows matter."""
    counts = _counts(max_rows)
    walk, findings = Walk(path, counts), []
    for each in _telling(sample, specs):
        inputs = {name: _batched(array, counts) for name, array in each.items()}
        findings.append(_conclude(walk.outputs(inputs).items(), counts))
    return worst(findings)


def judge_plan(plan: Plan, sample: Mapping[str, Array], max_rows: int) -> Finding:
    counts = _counts(max_rows)
    return worst(_judge_stages(plan, each, counts) for each in _telling(sample, plan.inputs))


def _telling(
    sample: Mapping[str, Array], specs: Sequence[TensorSpec]
) -> Iterator[Mapping[str, Array]]:
    """The sample, and one without its varying sizes of 0 and 1, at which mixing may not show."""
    yield sample
    larger = dict(sample)
    for spec in specs:
        array = sample[spec.name]
        sizes = zip(array.shape, spec.shape or [None] * array.ndim, strict=True)
        shape = [own if isinstance(told, int) else max(2, own) for own, told in sizes]
        larger[spec.name] = np.resize(array, [*array.shape[:1], *shape[1:]])
    if any(larger[name].shape != array.shape for name, array in sample.items()):
        yield larger


def _judge_stages(plan: Plan, sample: Mapping[str, Array], counts: Counts) -> Finding:
    slot = {i: _batched(sample[spec.name], counts) for i, spec in enumerate(plan.inputs)}
    returned = _returned_by_functions(plan, sample, counts)
    for stage in plan.stages:
        part, inputs = stage.part, [slot[tensor] for tensor in stage.reads]
        if part.function:
            own = Finding(Rows.IN_DOUBT, f"stage {stage.name!r} is a Python function")
            finding = worst([*(tensor.finding for tensor in inputs), own])
            for tensor in stage.writes:
                small, large = returned.get(tensor, (Known(), Known()))
                slot[tensor] = BatchTensor(small, large, from_request=True, finding=finding)
        else:
            walk = Walk(Path(part.path), counts, part.ops)
            outputs = walk.outputs(dict(zip(part.inputs, inputs, strict=True)))
            slot.update(zip(stage.writes, map(outputs.__getitem__, part.outputs), strict=True))
    results = zip(plan.outputs, plan.results, strict=True)
    return _conclude(((spec.name, slot[tensor]) for spec, tensor in results), counts)


def _counts(max_rows: int) -> Counts:
    """Not 1, since an axis of that size broadcasts and can be squeezed away. Even, and odd."""
    return 2, max(3, max_rows) | 1


def _batched(array: Array, counts: Counts) -> BatchTensor:
    small, large = (Known(ir.DataType(CODES[array.dtype]), (n, *array.shape[1:])) for n in counts)
    return BatchTensor(small, large, from_request=True)


def _conclude(outputs: Iterable[tuple[str, BatchTensor]], counts: Counts) -> Finding:
    findings = []
    for name, tensor in outputs:
        findings.append(tensor.finding)
        if [(each.shape or ())[:1] for each in (tensor.small, tensor.large)] != [*zip(counts)]:
            findings.append(Finding(Rows.IN_DOUBT, f"output {name!r} does not start with the rows"))
    return worst(findings)


def _returned_by_functions(
    plan: Plan, sample: Mapping[str, Array], counts: Counts
) -> dict[int, tuple[Known, Known]]:
    """The shapes that Python stages hand to later models, from runs of two and three rows."""
    is_function = [bool(stage.part.function) for stage in plan.stages]
    wanted = [i for i, own in enumerate(is_function) if own and not all(is_function[i:])]
    if not wanted:
        return {}
    stages = tuple(replace(stage, replicas=[any_cpu()]) for stage in plan.stages[: wanted[-1] + 1])
    runs = []
    for rows in 2, 3:
        inputs = [np.repeat(sample[spec.name][:1], rows, axis=0) for spec in plan.inputs]
        try:
            steps = trace(replace(plan, stages=stages), inputs)
        except StageError:  # it may need what only its own machine has
            return {}
        runs.append([array for step in steps for array in step.outputs.values()])
    known = {}
    for tensor, two, three in zip((t for s in stages for t in s.writes), *runs, strict=True):
        if two.ndim == three.ndim:
            growth = np.maximum(np.subtract(three.shape, two.shape), 0)
            shapes = (tuple(map(int, two.shape + growth * (n - 2))) for n in counts)
            small, large = (Known(ir.DataType(CODES[two.dtype]), shape) for shape in shapes)
            known[tensor] = small, large
    return known
