"""Picks the cuts for a given line of stages, from each stage's table of costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stageline.pipeline.partition.places import Floats, Places

SLACK = 1.01  # cuts this close to the best are as good, since the costs are measurements

# Shape arithmetic stays with its readers, where it can be folded, unless that costs this much.
_TIDY_ALLOWANCE = 1.25

# From the stages' costs to the line's: the slowest sets the throughput, and all add to the latency.
Combine = np.ufunc
SLOWEST: Combine = np.maximum
TOTAL: Combine = np.add


@dataclass(frozen=True)
class Balance:
    bounds: list[int]  # stage k runs from place bounds[k] to place bounds[k + 1]
    cost: float


def balance(tables: Sequence[Floats], places: Places, combine: Combine = SLOWEST) -> Balance | None:
    """The best cuts, or None if every choice has an infinite cost."""
    best = _cheapest(tables, places.price, combine)
    tidy = _cheapest([np.where(places.tidy, t, np.inf) for t in tables], places.price, combine)
    return tidy if best and tidy and tidy.cost <= best.cost * _TIDY_ALLOWANCE else best


def extend(reach: Floats, table: Floats, combine: Combine) -> tuple[Floats, NDArray[np.intp]]:
    """From the least cost to reach each place: that with one more stage, and where it starts."""
    options = combine(reach[:, None], table)
    starts = options.argmin(axis=0)
    return options[starts, np.arange(len(reach))], starts


def at_the_start(places: int) -> Floats:
    return np.array([0, *[np.inf] * (places - 1)])


def _cheapest(tables: Sequence[Floats], price: Floats, combine: Combine) -> Balance | None:
    """Of all the ways in which no stage is dearer than in the best, the one of the lowest price."""
    best = _shortest(tables, combine)
    if best is None or combine is TOTAL:
        return best
    priced = _shortest([np.where(t <= best.cost * SLACK, price, np.inf) for t in tables], TOTAL)
    assert priced is not None
    return Balance(priced.bounds, best.cost)


def _shortest(tables: Sequence[Floats], combine: Combine) -> Balance | None:
    reach = at_the_start(len(tables[0]))
    trail = []
    for table in tables:
        reach, starts = extend(reach, table, combine)
        trail.append(starts)
    if np.isinf(reach[-1]):
        return None
    bounds = [len(reach) - 1]
    for starts in reversed(trail):
        bounds.append(int(starts[bounds[-1]]))
    return Balance(bounds[::-1], float(reach[-1]))
