"""Where a row of nodes can be cut by measurement, and which of those places are best."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stageline.pipeline.graph.graph import Graph, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.quantized import is_inside_a_group
from stageline.pipeline.partition.kept import Kept

Floats = NDArray[np.float64]

# These are usually fused into the node before them, and a cut between the two would prevent it.
EPILOGUES = frozenset(
    {"Add", "BatchNormalization", "Clip", "Div", "Gelu", "LeakyRelu", "Mul", "QuantizeLinear"}
    | {"Relu", "Sigmoid", "Tanh"}
)


@dataclass(frozen=True)
class Places:
    """The possible cuts, and both ends of the row. Place i is just before row[at[i]]."""

    at: NDArray[np.intp]
    price: Floats  # about the number of tensors that cross there
    tidy: NDArray[np.bool_]  # no arithmetic on shapes is parted from its readers there

    @classmethod
    def find(
        cls,
        graph: Graph,
        row: Sequence[ir.Node],
        typed: Container[ir.Value],
        kept: Iterable[Kept] = (),
    ) -> Self:
        """Only `typed` tensors can cross a cut, and no cut parts what is `kept`."""
        spans = find_spans(row)
        barred = {v: 1 for v in spans if v not in typed or is_inside_a_group(v)}
        whole = kept_spans(row, kept)
        obstacles = crossing(spans, barred, len(row))
        obstacles += crossing(whole, dict.fromkeys(whole, 1), len(row))
        at = np.flatnonzero(obstacles == 0)
        price = crossing(spans, {v: 1.5 if is_fused(v) else 1 for v in spans}, len(row))
        shapes = crossing(spans, dict.fromkeys(graph.shapes, 1), len(row))
        return cls(at, price[at], shapes[at] == 0)

    def thinned(self, amounts: Floats, limit: int) -> Self:
        """At most about `limit` places: the best in each equal stretch of the nodes' `amounts`."""
        if len(self.at) <= limit:
            return self
        before = np.concatenate([[0], np.cumsum(amounts)])[self.at]
        stretch = (before / before[-1] * limit).astype(int)
        best_first = np.lexsort((self.price, ~self.tidy, stretch))
        firsts = np.unique(stretch[best_first], return_index=True)[1]
        kept = np.union1d(best_first[firsts], [0, len(self.at) - 1])
        return type(self)(self.at[kept], self.price[kept], self.tidy[kept])


def find_spans(row: Sequence[ir.Node]) -> dict[ir.Value, tuple[int, int]]:
    """For each tensor written and read in the row, where it is written and last read."""
    written = {value: i for i, node in enumerate(row) for value in writes(node)}
    return {
        value: (written[value], i)
        for i, node in enumerate(row)
        for value in reads(node)
        if value in written
    }


def kept_spans(row: Sequence[ir.Node], kept: Iterable[Kept]) -> dict[ir.Value, tuple[int, int]]:
    """For the input of each that lies wholly in the row, its first and its last node."""
    position = {node: i for i, node in enumerate(row)}
    own = {
        each.input: [position[node] for node in each.nodes]
        for each in kept
        if each.nodes <= position.keys()
    }
    return {value: (min(positions), max(positions)) for value, positions in own.items()}


def crossing(
    spans: Mapping[ir.Value, tuple[int, int]], amounts: Mapping[ir.Value, float], length: int
) -> Floats:
    """Before each node and after the last, the total amount of the tensors that are under way."""
    changes = [0.0] * (length + 1)
    for value, (first, last) in spans.items():
        changes[first + 1] += amounts.get(value, 0)
        changes[last + 1] -= amounts.get(value, 0)
    return np.cumsum(changes)


def is_fused(value: ir.Value) -> bool:
    readers = value.consumers()
    return len(readers) == 1 and readers[0].op_type in EPILOGUES
