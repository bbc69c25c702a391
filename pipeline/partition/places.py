"""Where a row of nodes can be cut by measurement, and which of those places are best."""

from collections.abc import Container, Mapping, Sequence
from itertools import accumulate, pairwise

import onnx_ir as ir

from stageline.pipeline.partition.balance import balance
from stageline.pipeline.partition.graph import Graph, reads, writes

# These are usually fused into the node before them, and a cut between the two would prevent it.
_EPILOGUES = frozenset(
    {"Add", "BatchNormalization", "Clip", "Div", "Gelu", "LeakyRelu", "Mul", "QuantizeLinear"}
    | {"Relu", "Sigmoid", "Tanh"}
)

# Shape arithmetic stays with its readers, where it can be folded, unless that costs this much.
_SHAPE_ALLOWANCE = 1.25


def cut_evenly(
    graph: Graph,
    row: Sequence[ir.Node],
    parts: int,
    costs: Mapping[ir.Node, float],
    typed: Container[ir.Value],
) -> list[Sequence[ir.Node]] | None:
    """`row` in `parts` that take about as long as each other, or None if it has too few places.

    Only `typed` tensors can cross a cut.
    """
    spans = _spans(row)
    shapes = _shape_arithmetic(graph)

    def crossing(weights: Mapping[ir.Value, float]) -> list[float]:
        """For each place, the total weight of the tensors that would cross a cut there."""
        changes = [0.0] * (len(row) + 1)
        for value, (first, last) in spans.items():
            changes[first + 1] += weights.get(value, 0)
            changes[last + 1] -= weights.get(value, 0)
        return list(accumulate(changes))

    price = crossing({value: 1.5 if _is_fused(value) else 1 for value in spans})
    untyped = crossing({value: 1 for value in spans if value not in typed})
    shape = crossing(dict.fromkeys(shapes, 1))
    possible = {place: price[place] for place in range(1, len(row)) if not untyped[place]}
    clean = {place: price[place] for place in possible if not shape[place]}

    times = [costs.get(node, 0.0) for node in row]
    best, tidy = balance(times, possible, parts), balance(times, clean, parts)
    if best is None:
        return None
    if tidy and tidy.slowest <= best.slowest * _SHAPE_ALLOWANCE:
        best = tidy
    return [row[start:end] for start, end in pairwise([0, *best.cuts, len(row)])]


def _spans(row: Sequence[ir.Node]) -> dict[ir.Value, tuple[int, int]]:
    """For each tensor written and read in the row, where it is written and last read."""
    written = {value: i for i, node in enumerate(row) for value in writes(node)}
    return {
        value: (written[value], i)
        for i, node in enumerate(row)
        for value in reads(node)
        if value in written
    }


def _shape_arithmetic(graph: Graph) -> set[ir.Value]:
    """The tensors that follow from shapes and weights alone."""
    found: set[ir.Value] = set()
    for node in graph.nodes:
        varying = [value for value in reads(node) if not graph.is_constant(value)]
        if node.op_type in ("Shape", "Size") or (varying and found.issuperset(varying)):
            found.update(writes(node))
    return found


def _is_fused(value: ir.Value) -> bool:
    readers = value.consumers()
    return len(readers) == 1 and readers[0].op_type in _EPILOGUES
