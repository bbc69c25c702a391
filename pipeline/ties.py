"""Finds the axes of a pipeline's inputs that have to be equally long.

A shared name does not show that, as some exporters give one name to unrelated sizes. Two axes are
tied if they have the same name and also meet in a node that lines them up.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import onnx

from stageline.pipeline.plan import Dimension, StagePlan, TensorSpec
from stageline.pipeline.symbolic import Shapes, infer_shapes, shapes_in

Axis = tuple[int, int]  # an input's position, and one of its axes

_BROADCASTING = {
    *("Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum", "Where"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Xor"),
}


class Tie(NamedTuple):
    broadcasts: bool  # then either size may also be 1
    first: Axis
    second: Axis
    op_type: str


def find_ties(inputs: Sequence[TensorSpec], stages: Sequence[StagePlan]) -> list[Tie]:
    """Each tie holds for a request in which the axes of all the earlier ones are equal.

    Inference loses a size where two names meet. So it is repeated, with one name for tied axes.
    """
    models = {
        i: onnx.load(stage.part.path, format="protobuf", load_external_data=False)
        for i, stage in enumerate(stages)
        if not stage.part.function
    }
    declared = {
        (i, axis): size
        for i, spec in enumerate(inputs)
        for axis, size in enumerate(spec.shape or ())
    }
    symbols = {axis: f"@{axis}" for axis, size in declared.items() if isinstance(size, str)}
    axes: dict[Dimension, Axis] = {symbol: axis for axis, symbol in symbols.items()}

    def meetings() -> Iterator[Tie]:
        known: dict[int, tuple[Dimension, ...]] = {
            i: tuple(symbols.get((i, axis), size) for axis, size in enumerate(spec.shape or ()))
            for i, spec in enumerate(inputs)
        }
        for i, model in models.items():
            part, reads, writes = stages[i].part, stages[i].reads, stages[i].writes
            given = {name: known.get(t, ()) for name, t in zip(part.inputs, reads, strict=True)}
            shapes = shapes_in(infer_shapes(model, given, follow_values=True).graph)
            for node in model.graph.node:
                for broadcasts, a, b in _lined_up(node, shapes):
                    if a != b and {a, b} <= axes.keys() and declared[axes[a]] == declared[axes[b]]:
                        yield Tie(broadcasts, axes[a], axes[b], node.op_type)
            # The names that inference makes up mean nothing in the next model.
            for name, tensor in zip(part.outputs, writes, strict=True):
                known[tensor] = tuple(s if s in axes else None for s in shapes.get(name, ()))

    ties: list[Tie] = []
    while found := sorted(set(meetings())):
        ties += found
        for tie in found:
            kept, dropped = symbols[tie.first], symbols[tie.second]
            symbols |= {axis: kept for axis, symbol in symbols.items() if symbol == dropped}
    return ties


def _lined_up(node: onnx.NodeProto, shapes: Shapes) -> Iterator[tuple[bool, Dimension, Dimension]]:
    """Pairs of sizes that the node needs equal, and whether it broadcasts them."""
    if node.domain or node.op_type not in {*_BROADCASTING, "Concat", "MatMul"}:
        return
    for a, b in combinations(filter(None, map(shapes.get, node.input)), 2):
        from_the_end = list(zip(a[::-1], b[::-1], strict=False))
        if node.op_type == "Concat":
            joined = ~node.attribute[0].i % len(a)
            del from_the_end[joined : joined + 1]
        elif node.op_type == "MatMul":
            yield False, a[-1], b[-2:][0]
            del from_the_end[:2]
        yield from ((node.op_type != "Concat", *pair) for pair in from_the_end)
