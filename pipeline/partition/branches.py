"""Finds a model's parallel branches, such as two towers, so that stages can run them side by side.

A set of a row's nodes is an integer here, with a bit for each node.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import compress
from operator import or_

import numpy as np
from numpy.typing import NDArray

from stageline.pipeline.graph.graph import all_reads, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.quantized import is_inside_a_group

_WORTH = 0.05  # of the whole's time: a fork that saves less would not pay for its stages

Row = Sequence[ir.Node]


def fork(
    row: Row, seconds: Mapping[ir.Node, float], typed: Container[ir.Value]
) -> Iterator[list[Row]]:
    """Ever finer divisions of `row`, each in running order and with one more branch.

    Only `typed` tensors cross from one part to another.
    """
    parts, least = [row], _WORTH * sum(seconds[node] for node in row)
    while True:
        forks = [_Forks(part, seconds, typed).best(least) for part in parts]
        i = max(range(len(parts)), key=lambda i: forks[i][0])
        if not forks[i][1]:
            return
        yield (parts := [*parts[:i], *forks[i][1], *parts[i + 1 :]])


class _Forks:
    """The ways to divide a row into a stem, two branches that need only that, and the rest."""

    def __init__(
        self, row: Row, seconds: Mapping[ir.Node, float], typed: Container[ir.Value]
    ) -> None:
        self._row, self._typed = row, typed
        self._seconds = np.array([seconds[node] for node in row])
        self._needs: dict[ir.Value, int] = {}  # the nodes that it takes to compute each tensor
        for i, node in enumerate(row):
            needs = 1 << i
            for value in reads(node):
                needs |= self._needs.get(value, 0)
            self._needs |= dict.fromkeys(writes(node), needs)

    def best(self, least: float) -> tuple[float, list[Row]]:
        """The seconds that it saves and its parts, or nothing if none saves more than `least`."""
        read = set(all_reads(self._row))
        ends = [value for value in self._needs if value not in read]
        sides = (self._sides(joined) for joined in [ends, *map(reads, self._row)])
        savings = [(min(self._time(a & ~b), self._time(b & ~a)), a, b) for a, b in sides if b]
        for saving, a, b in sorted(savings, reverse=True):
            if saving <= least:
                break
            rest = (1 << len(self._row)) - 1 & ~(a | b)
            sets = filter(None, [a & b, *sorted([a & ~b, b & ~a]), rest])
            parts: list[Row] = [[*compress(self._row, self._bits(each))] for each in sets]
            if all(map(self._may_cross, self._crossing(parts))):
                return saving, parts
        return 0, []

    def _sides(self, joined: Iterable[ir.Value]) -> tuple[int, int]:
        """What it takes to compute these tensors, shared out about evenly."""
        needs = {self._needs[value] for value in self._crossable(joined)}
        if reduce(or_, needs, 0) in needs:  # one of them waits for the others, as at a shortcut
            return 0, 0
        a = b = 0
        for each in sorted(needs, key=self._time, reverse=True):
            a, b = (a | each, b) if not a or self._time(a) < self._time(b) else (a, b | each)
        return a, b

    def _crossable(self, values: Iterable[ir.Value]) -> Iterator[ir.Value]:
        """In the place of one that cannot cross a cut, those that it is made from."""
        pending, seen = [*values], set[ir.Value]()
        while pending:
            if (value := pending.pop()) in self._needs and value not in seen:
                seen.add(value)
                if self._may_cross(value):
                    yield value
                elif producer := value.producer():
                    pending += reads(producer)

    def _crossing(self, parts: Sequence[Row]) -> Iterator[ir.Value]:
        for part in parts:
            own = set(part)
            yield from (v for v in all_reads(part) if v in self._needs and v.producer() not in own)

    def _may_cross(self, value: ir.Value) -> bool:
        return value in self._typed and not is_inside_a_group(value)

    def _time(self, nodes: int) -> float:
        return float(self._seconds @ self._bits(nodes))

    def _bits(self, nodes: int) -> NDArray[np.uint8]:
        packed = np.frombuffer(nodes.to_bytes(len(self._row) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=len(self._row), bitorder="little")
