"""Judges whether a batch's rows affect each other, in a whole model or in a Plan's stages."""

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
Axes = Mapping[str, int | None]  # of tensors' rows, where that is not 0; None: it has no rows


def judge_model(
    path: Path, sample: Mapping[str, Array], max_rows: int, specs: Sequence[TensorSpec] = ()
) -> Finding:
    """Only the types and shapes of the sample's rows matter."""
    counts = _counts(max_rows)
    walk, findings = Walk(path, counts), []
    for each in _revealing_samples(sample, specs, {}):
        inputs = {name: _batched(array, 0, counts) for name, array in each.items()}
        findings.append(_conclude(walk.outputs(inputs).items(), {}, counts))
    return worst(findings)


def judge_plan(
    plan: Plan,
    sample: Mapping[str, Array],
    max_rows: int,
    inputs: Axes | None = None,
    outputs: Axes | None = None,
) -> Finding:
    counts, inputs = _counts(max_rows), inputs or {}
    return worst(
        _conclude(_results(plan, each, inputs, counts), outputs or {}, counts)
        for each in _revealing_samples(sample, plan.inputs, inputs)
    )


def _revealing_samples(
    sample: Mapping[str, Array], specs: Sequence[TensorSpec], axes: Axes
) -> Iterator[Mapping[str, Array]]:
    """The sample, and one without its varying sizes of 0 and 1, at which mixing may not show."""
    yield sample
    larger = dict(sample)
    for spec in specs:
        if (rows := axes.get(spec.name, 0)) is not None:
            array = sample[spec.name]
            sizes = zip(array.shape, spec.shape or [None] * array.ndim, strict=True)
            shape = [own if isinstance(told, int) else max(2, own) for own, told in sizes]
            shape[rows : rows + 1] = array.shape[rows : rows + 1]
            larger[spec.name] = np.resize(array, shape)
    if any(larger[name].shape != array.shape for name, array in sample.items()):
        yield larger


def _results(
    plan: Plan, sample: Mapping[str, Array], axes: Axes, counts: Counts
) -> list[tuple[str, BatchTensor]]:
    given = [(sample[spec.name], axes.get(spec.name, 0)) for spec in plan.inputs]
    slot = {i: _batched(*each, counts) for i, each in enumerate(given)}
    returned = _returned_by_functions(plan, given, counts)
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
    return [(spec.name, slot[tensor]) for spec, tensor in results]


def _counts(max_rows: int) -> Counts:
    """An even and an odd batch size. Not 1, as such an axis broadcasts and can be squeezed."""
    return 2, max(3, max_rows) | 1


def _batched(array: Array, axis: int | None, counts: Counts) -> BatchTensor:
    """An input without rows is the same for the whole batch, like a weight of unknown values."""
    dtype, shape = ir.DataType(CODES[array.dtype]), array.shape
    if axis is None:
        return BatchTensor(Known(dtype, shape), Known(dtype, shape))
    small, large = (Known(dtype, (*shape[:axis], n, *shape[axis + 1 :])) for n in counts)
    return BatchTensor(small, large, from_request=True)


def _conclude(outputs: Iterable[tuple[str, BatchTensor]], axes: Axes, counts: Counts) -> Finding:
    findings = []
    for name, tensor in outputs:
        findings.append(tensor.finding)
        shapes = ((each.shape or ())[axes.get(name) :] for each in (tensor.small, tensor.large))
        if [shape[:1] for shape in shapes] != [*zip(counts)]:
            findings.append(Finding(Rows.IN_DOUBT, f"output {name!r} does not start with the rows"))
    return worst(findings)


def _returned_by_functions(
    plan: Plan, given: Sequence[tuple[Array, int | None]], counts: Counts
) -> dict[int, tuple[Known, Known]]:
    """The shapes that Python stages hand to later models, from runs of two and three rows."""
    is_function = [bool(stage.part.function) for stage in plan.stages]
    wanted = [i for i, own in enumerate(is_function) if own and not all(is_function[i:])]
    if not wanted:
        return {}
    stages = tuple(replace(stage, replicas=[any_cpu()]) for stage in plan.stages[: wanted[-1] + 1])
    runs = []
    for rows in 2, 3:
        inputs = [a if axis is None else a.take([0] * rows, axis) for a, axis in given]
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
