"""The page's picture of the stages and their links. Stages that run side by side share a column.

Sizes are in pixels at the least width, beyond which the picture stretches.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stageline.pipeline.partition.schedule import depths

Link = tuple[int, int]  # from and to: stages, with -1 for the inputs and their number for results

_END, _BOX, _GAP = 56, 116, 84  # widths
_BEND = 24  # of a gap; a link's label has the rest
_HEIGHT, _BETWEEN, _LANE = 128, 16, 26
_PORTS, _LOW_PORTS = 24, 9  # between the links at one side of a box


class Box(NamedTuple):
    """A stage, the inputs or the results."""

    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def middle(self) -> float:
        return self.top + self.height / 2


class Arrow(NamedTuple):
    """The way of a link."""

    path: str  # as in SVG
    tip: tuple[float, float]
    label: Box  # it stands on the line
    is_detour: bool  # it passes below the columns that it skips


class Diagram:
    """The boxes and arrows of a graph of stages."""

    def __init__(self, sources: Sequence[Sequence[int]], links: Sequence[Link]) -> None:
        """`sources` has, for each stage, those that it reads."""
        self._ends = -1, len(sources)
        column = dict(enumerate(depths(sources)))
        column |= {-1: -1, len(sources): max(column.values()) + 1}
        self._lanes = _stack({link: (column[link[0]], column[link[1]]) for link in links})
        columns = [[s for s in column if column[s] == i] for i in range(column[len(sources)])]
        self._floor = max(map(len, columns)) * (_HEIGHT + _BETWEEN) - _BETWEEN
        self.width = 2 * _END + _GAP + len(columns) * (_BOX + _GAP)
        self.height = self._floor + _LANE * max(self._lanes.values(), default=0) + _BETWEEN
        self.boxes: dict[int, Box] = {}
        for end, left in zip(self._ends, (0, self.width - _END), strict=True):
            reached = (self._lane(link) + _BETWEEN for link in self._lanes if end in link)
            self.boxes[end] = Box(left, 0, _END, max(reached, default=self._floor))
        for i, stages in enumerate(columns):
            self._place(stages, sources, _END + _GAP + i * (_BOX + _GAP))
        self._links = links
        self.arrows = {link: self._arrow(link) for link in links}

    def _place(self, stages: Sequence[int], sources: Sequence[Sequence[int]], left: int) -> None:
        """Each as near to the height of those that it reads as the others allow."""
        step, centred = _HEIGHT + _BETWEEN, [(self._floor - _HEIGHT) / 2]
        tops = ([self.boxes[each].top for each in sources[stage]] or centred for stage in stages)
        wanted = dict(zip(stages, map(statistics.fmean, tops), strict=True))
        top = statistics.fmean(wanted.values()) - (len(stages) - 1) * step / 2
        top = max(0, min(top, self._floor + _BETWEEN - len(stages) * step))
        for i, stage in enumerate(sorted(stages, key=wanted.__getitem__)):
            self.boxes[stage] = Box(left, top + i * step, _BOX, _HEIGHT)

    def _arrow(self, link: Link) -> Arrow:
        left, right = self.boxes[link[0]].right, self.boxes[link[1]].left
        start, end = self._port(link, 0), self._port(link, 1)
        if link not in self._lanes:
            path = f"M{left},{start} {_bend(left, start, end)} H{right}"
            straight = left if start == end else left + _BEND
            return Arrow(path, (right, end), Box(straight, end, right - straight, 0), False)
        lane, rise = self._lane(link), right - _GAP / 2 - _BEND / 2
        path = f"M{left},{start} {_bend(left, start, lane)} H{rise} {_bend(rise, lane, end)}"
        label = Box(left + _BEND, lane, rise - left - _BEND, 0)
        return Arrow(f"{path} H{right}", (right, end), label, True)

    def _port(self, link: Link, side: int) -> float:
        """The height at which a link leaves its source, side 0, or reaches its target."""
        stage, is_detour = link[side], link in self._lanes
        if stage in self._ends:  # these are tall enough for it to go straight
            return self._lane(link) if is_detour else self._port(link, 1 - side)
        box = self.boxes[stage]
        own = [e for e in self._links if e[side] == stage and (e in self._lanes) == is_detour]
        if is_detour:
            below = sorted(own, key=self._lane, reverse=True).index(link)
            return max(box.middle, box.top + box.height - _LOW_PORTS * (below + 1))
        above = sorted(own, key=lambda each: self.boxes[each[1 - side]].middle).index(link)
        return box.middle + (above - (len(own) - 1) / 2) * min(_PORTS, box.height / len(own))

    def _lane(self, link: Link) -> float:
        return self._floor + _LANE * self._lanes[link]


def _bend(x: float, before: float, after: float) -> str:
    return f"C{x + _BEND / 2},{before} {x + _BEND / 2},{after} {x + _BEND},{after}"


def _stack(columns: Mapping[Link, tuple[int, int]]) -> dict[Link, int]:
    """The links that skip columns, each with a lane in which it meets no other, counted from 1."""
    lanes: dict[Link, int] = {}
    for link, (first, last) in sorted(columns.items(), key=lambda each: each[1][1] - each[1][0]):
        met = (n for e, n in lanes.items() if columns[e][0] < last and first < columns[e][1])
        if last > first + 1:
            lanes[link] = max(met, default=0) + 1
    return lanes
