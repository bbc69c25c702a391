"""The cost model: what a stage would take, for every run of nodes that it might be given.

Each cost is a table, in which [i, j] is for the nodes from place i to place j.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from stageline.pipeline.graph.graph import Graph, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.partition.kept import Kept
from stageline.pipeline.partition.places import Floats, Places, crossing, find_spans

Key = TypeVar("Key")

MAX_PLACES = 400  # the tables grow with its square, and cuts cannot be timed finer anyway


@dataclass(frozen=True)
class Speed:
    """The measured speed of one device on a graph, at one thread count and batch size."""

    seconds: Sequence[float]  # for each of the graph's nodes; infinite if it cannot run it
    seconds_per_byte: float = 0.0  # to copy tensors to and from it, within its machine
    cores: float = 1.0  # that it keeps busy
    refusal: str = ""  # why it cannot run the first such node


class Costs:
    """The tables of time and memory for one row of a graph's nodes."""

    def __init__(
        self,
        graph: Graph,
        row: Sequence[ir.Node],
        typed: Container[ir.Value],
        sizes: Mapping[ir.Value, float],
        speeds: Iterable[Speed],
        kept: Sequence[Kept] = (),
    ) -> None:
        """`sizes` are in bytes. The places are spread evenly over the time that `speeds` take."""
        self.row = row
        staying = {value for each in kept for value in (each.input, each.output)}
        sizes = {value: size for value, size in sizes.items() if value not in staying}
        position = {node: i for i, node in enumerate(graph.nodes)}
        self._nodes = [position[node] for node in row]
        weights = [graph.weights_of([node]) for node in row]
        amounts = [np.ones(len(row)), np.array([sum(each.values()) for each in weights])]
        amounts += [np.nan_to_num(self.of_row(speed), posinf=0) for speed in speeds]
        shares = np.sum([each / each.sum() for each in amounts if each.any()], axis=0)
        self.places = Places.find(graph, row, typed, kept).thinned(shares, MAX_PLACES)

        # A node is in block b if it lies between places b and b + 1.
        blocks = np.searchsorted(self.places.at, range(len(row)), side="right") - 1
        self._blocks: list[int] = blocks.tolist()
        self.weights = self._read(weights, {})
        held = {each.output: each.size for each in kept}
        self._held = self._between(np.array([sum(held.get(v, 0) for v in n.outputs) for n in row]))
        self._moved = self._find_moved(graph, sizes)
        self.crossing = self._find_crossing(graph, sizes)  # the bytes under way at each place
        self.decoding = any(each.is_cache for each in kept)
        if self.decoding:  # its last stage picks the tokens, and only those come and go
            self.crossing[[0, -1]] = 0
        live = crossing(find_spans(row), sizes, len(row))
        live = live[:-1] + [sum(sizes.get(v, 0) for v in writes(node)) for node in row]
        peaks = np.concatenate([[0], np.maximum.reduceat(live, self.places.at[:-1])])
        self._live = np.maximum.accumulate(np.triu(np.tile(peaks, (len(peaks), 1)), 1), axis=1)

    def seconds(self, speed: Speed, batch: int = 1, memory: float = math.inf) -> Floats:
        """Infinite for a run that is empty, exceeds `memory`, or that the device cannot run."""
        times = self.of_row(speed)
        total, refused = (
            self._between(each) for each in (np.nan_to_num(times, posinf=0), np.isinf(times))
        )
        total += self._moved * batch * speed.seconds_per_byte
        barred = (refused > 0) | (self.memory(batch) > memory) | np.tri(len(total), dtype=bool)
        return np.where(barred, np.inf, total)

    def memory(self, batch: int = 1) -> Floats:
        """The weights, what sequences keep, and the most that other tensors take at one time."""
        return np.asarray(self.weights + self._held + self._live * batch)

    def of_row(self, speed: Speed) -> Floats:
        return np.asarray(speed.seconds, float)[self._nodes]

    def _between(self, amounts: Floats) -> Floats:
        before = np.concatenate([[0], np.cumsum(amounts)])[self.places.at]
        return np.asarray(before[None, :] - before[:, None], float)

    def _find_moved(self, graph: Graph, sizes: Mapping[ir.Value, float]) -> Floats:
        rows = list(zip(self.row, self._blocks, strict=True))
        written = {value: block for node, block in rows for value in writes(node)}
        last_read = {value: block for node, block in rows for value in reads(node)}
        last_read |= dict.fromkeys(self._read_outside(graph), len(self.places.at) - 1)
        inward = self._read(
            [{v: sizes[v] for v in reads(node) if v in sizes} for node in self.row], written
        )
        return inward + self._table(
            (0, block, block + 1, last_read.get(value, block), sizes.get(value, 0))
            for value, block in written.items()
        )

    def _find_crossing(self, graph: Graph, sizes: Mapping[ir.Value, float]) -> Floats:
        """The row's inputs are under way from its start, and its outputs until its end."""
        written = {value: i for i, node in enumerate(self.row) for value in writes(node)}
        last_read = {value: i for i, node in enumerate(self.row) for value in reads(node)}
        last_read |= {v: len(self.row) for v in self._read_outside(graph) if v in written}
        spans = {value: (written.get(value, -1), last) for value, last in last_read.items()}
        return crossing(spans, sizes, len(self.row) + 1)[self.places.at].astype(float)

    def _read_outside(self, graph: Graph) -> list[ir.Value]:
        own = set(self.row)
        read = [value for node in graph.nodes if node not in own for value in reads(node)]
        return [*read, *(value for _, value in graph.outputs)]

    def _read(self, amounts: Sequence[Mapping[Key, float]], written: Mapping[Key, int]) -> Floats:
        """The total of what a run's nodes read and none of them writes, each thing counted once."""
        previous = defaultdict[Key, int](lambda: -1, written)
        areas = []
        for block, reading in zip(self._blocks, amounts, strict=True):
            for key, amount in reading.items():
                # It counts in the runs of which this block is the first to touch it.
                areas.append((previous[key] + 1, block, block + 1, len(self.places.at) - 1, amount))
                previous[key] = block
        return self._table(areas)

    def _table(self, areas: Iterable[tuple[int, int, int, int, float]]) -> Floats:
        """Add up amounts over rectangles, each given by its first and last row and column."""
        corners = np.zeros((len(self.places.at) + 1,) * 2)
        for top, bottom, left, right, amount in areas:
            if top <= bottom and left <= right:
                corners[top, left] += amount
                corners[top, right + 1] -= amount
                corners[bottom + 1, left] -= amount
                corners[bottom + 1, right + 1] += amount
        return corners.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
