"""Finds the node at which padding first reaches a request's own values."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import StageError
from stageline.pipeline.core.batching import is_coarse
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.difference import difference, tolerance_for
from stageline.pipeline.core.plan import Part, Plan
from stageline.pipeline.graph.coupling.axes import RESHAPES
from stageline.pipeline.graph.graph import MEASURING, label, name_of, reads, writes
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.probe.inner import tensor_names
from stageline.pipeline.probe.trace import StageTrace, trace

Operation = tuple[str, list[str], list[str]]  # what to call it, what it reads and what it writes


def find_leak(plan: Plan, plain: Sequence[Array], padded: Sequence[Array], tolerance: float) -> str:
    """For one row, run twice. It goes back from the results, through whatever has changed.

    It also goes through whole numbers, where a change may hide. "" if it finds none.
    """
    plan = replace(plan, stages=tuple(replace(s, replicas=[any_cpu()]) for s in plan.stages))
    inner = {i: tensor_names(stage.part) for i, stage in enumerate(plan.stages)}
    try:
        traces = [trace(plan, inputs, inner) for inputs in (plain, padded)]
    except StageError:  # it may need what only its own machine has
        return ""
    suspects, found = set(plan.results), ""
    for stage, *both in reversed(list(zip(plan.stages, *traces, strict=True))):
        part, (changed, same) = stage.part, _compare(*both, tolerance=tolerance)
        names = {name for name, t in zip(part.outputs, stage.writes, strict=True) if t in suspects}
        for called, read, written in reversed(_operations(part)):
            if wanted := names.intersection(written) - same:
                if called and wanted & changed and changed.isdisjoint(read):
                    found = called if part.function else f"the {called} in {stage}"
                names.update(read)
        suspects |= {t for name, t in zip(part.inputs, stage.reads, strict=True) if name in names}
    return found


def _compare(
    plain: StageTrace, padded: StageTrace, *, tolerance: float
) -> tuple[set[str], set[str]]:
    """The floats whose unpadded corner has changed, and those whose has not."""
    changed, same = set[str](), set[str]()
    first, others = plain.inputs | plain.first, padded.inputs | padded.outputs
    for name, array in (plain.inputs | plain.outputs).items():
        is_random = difference(first[name], array) > 0
        if array.dtype.kind == "f" and array.ndim == others[name].ndim and not is_random:
            error = difference(np.asarray(others[name][tuple(map(slice, array.shape))]), array)
            if error > tolerance_for(array, tolerance):
                changed.add(name)
            elif not is_coarse(array):
                same.add(name)
    return changed, same


def _operations(part: Part) -> list[Operation]:
    """A reshape only moves the corner, so it goes by no name."""
    if part.function:
        return [(f"{part.function}()", part.inputs, part.outputs)]
    graph = read_model(Path(part.path)).graph
    graph.sort()
    return [
        (
            "" if node.op_type in RESHAPES else label(node),
            [] if node.op_type in MEASURING else list(map(name_of, reads(node))),
            list(map(name_of, writes(node))),
        )
        for node in graph
    ]
