"""Finds the axes of a pipeline's inputs that have to be equally long.

A shared name does not show that, as some exporters give one name to unrelated sizes. Two axes are
tied if they have the same name and also meet in a node that lines them up.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, zip_longest
from typing import NamedTuple

import onnx
from onnx.version_converter import ConvertError, convert_version

from stageline.pipeline.core.plan import Dimension, StagePlan, TensorSpec
from stageline.pipeline.graph.symbolic import Shapes, infer_shapes, shapes_in

Axis = tuple[int, int]  # an input's position, and one of its axes

_MAX_ROUNDS = 12
_FOLLOWS_VALUES = 15  # the first opset in which inference follows sizes into a Reshape
_BROADCASTING = {
    *("Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum", "Where"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Xor"),
}


class Tie(NamedTuple):
    """Two axes that a node needs equally long."""

    broadcasts: bool  # then either size may also be 1
    first: Axis
    second: Axis
    op_type: str


def find_ties(inputs: Sequence[TensorSpec], stages: Sequence[StagePlan]) -> list[Tie]:
    """Each tie holds for a request in which the axes of all the earlier ones are equal.

    Inference loses a size where two names meet. So it is repeated, with one name for tied axes.
    When that finds no more, a broadcast is assumed to keep the size of an input's axis.
    """
    search = _TieSearch(inputs, stages)
    ties: list[Tie] = []
    for _ in range(_MAX_ROUNDS):
        if found := sorted(set(search.meetings())):
            ties += found
            search.unite(found)
        elif not search.assume_broadcasts():
            break
    return ties


class _TieSearch:
    """A search that follows the inputs' axes through the stages, each under its own symbol."""

    def __init__(self, inputs: Sequence[TensorSpec], stages: Sequence[StagePlan]) -> None:
        self._inputs = inputs
        self._models = [(s, _load(s.part.path)) for s in stages if not s.part.function]
        self._names = {
            (i, axis): size
            for i, spec in enumerate(inputs)
            for axis, size in enumerate(spec.shape or ())
            if isinstance(size, str)
        }
        self._symbols = {axis: f"@{axis}" for axis in self._names}
        self._axes: dict[Dimension, Axis] = {symbol: axis for axis, symbol in self._symbols.items()}
        # For each model: what the last round inferred, and what the next one takes for granted.
        self._inferred: list[Shapes] = [{} for _ in self._models]
        self._assumed: list[Shapes] = [{} for _ in self._models]

    def meetings(self) -> Iterator[Tie]:
        known = {
            i: tuple(self._symbols.get((i, axis)) for axis in range(len(spec.shape or ())))
            for i, spec in enumerate(self._inputs)
        }
        assumes = any(self._assumed)  # an assumption is wrong for a size of 1
        for i, (stage, model) in enumerate(self._models):
            given = dict(
                zip(stage.part.inputs, (known.get(t, ()) for t in stage.reads), strict=True)
            )
            given |= {name: self._own(shape) for name, shape in self._assumed[i].items()}
            self._inferred[i] = shapes = shapes_in(
                infer_shapes(model, given, follow_values=True).graph
            )
            for node in model.graph.node:
                for broadcasts, a, b in _lined_up(node, shapes):
                    first, second = self._axes.get(a), self._axes.get(b)
                    if first and second and a != b and self._names[first] == self._names[second]:
                        yield Tie(broadcasts or assumes, first, second, node.op_type)
            for name, tensor in zip(stage.part.outputs, stage.writes, strict=True):
                known[tensor] = self._own(shapes.get(name, ()))

    def unite(self, ties: Sequence[Tie]) -> None:
        for tie in ties:
            kept, dropped = self._symbols[tie.first], self._symbols[tie.second]
            self._symbols |= {axis: kept for axis, s in self._symbols.items() if s == dropped}

    def assume_broadcasts(self) -> bool:
        """Name the sizes that inference lost in a broadcast. Returns whether there were any."""
        before = [dict(each) for each in self._assumed]
        for (_, model), shapes, assumed in zip(
            self._models, self._inferred, self._assumed, strict=True
        ):
            for node in model.graph.node:
                if not node.domain and node.op_type in _BROADCASTING and node.output[0] in shapes:
                    own = [
                        self._own(shapes.get(name, ()))[::-1]
                        for name in node.output[:] + node.input[:]
                    ]
                    best = tuple(next(filter(None, sizes), None) for sizes in zip_longest(*own))
                    if best != own[0]:
                        assumed[node.output[0]] = best[::-1]
        return before != self._assumed

    def _own(self, shape: Sequence[Dimension]) -> tuple[str | None, ...]:
        """The shape in our symbols alone, as the names that inference makes up last one round."""
        return tuple(self._symbols[self._axes[s]] if s in self._axes else None for s in shape)


def _load(path: str) -> onnx.ModelProto:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if any(not opset.domain and opset.version < _FOLLOWS_VALUES for opset in model.opset_import):
        with suppress(RuntimeError, ConvertError, onnx.shape_inference.InferenceError):
            return convert_version(model, _FOLLOWS_VALUES)
    return model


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
