"""The search for cuts: the cheapest ways to share a row of nodes among a line of stages.

A line is grown one stage at a time. Of the lines that are equally long and in the same state, only
the cheapest to each place is kept. That makes the search polynomial in the number of workers, where
trying every order is not. Measured cuts are the case with one choice of stage at each step.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stageline.pipeline.partition.places import Floats, Places

SLACK = 1.01  # cuts this close to the best are as good, since the costs are measurements

# Shape arithmetic stays with its readers, where it can be folded, unless that costs this much.
_TIDY_SLACK = 1.25

# From the stages' costs to the line's: the slowest sets the throughput, and all add to the latency.
Combine = np.ufunc
SLOWEST: Combine = np.maximum
TOTAL: Combine = np.add

Choice = TypeVar("Choice")
State = TypeVar("State", bound=Hashable)


class Line(NamedTuple, Generic[Choice]):
    """Stages that take the whole row between them, and what that costs."""

    cost: float
    stages: list[Choice]
    bounds: list[int]  # stage k runs from place bounds[k] to place bounds[k + 1]


def search(
    start: State,
    choices: Callable[[State], Iterable[tuple[Choice, Floats, State]]],
    places: int,
    combine: Combine,
    beam: int | None = None,
) -> Iterator[Line[Choice]]:
    """The cheapest line of each length to each state, the shortest first.

    `choices` gives each stage that may come next, with its table of costs and the state after it.
    With a `beam`, only so many states of each length grow on: those that get furthest, cheapest.
    """
    # For each place: the least cost to get there, and the stages that do, with where each ends.
    reached: dict[State, tuple[Floats, list[tuple[tuple[Choice, int], ...]]]]
    reached = {start: (np.array([0, *[np.inf] * (places - 1)]), [()] * places)}
    while reached:
        shorter, reached = [*reached.items()], {}
        if beam and len(shorter) > beam:
            shorter = sorted(shorter, key=lambda each: _beam_rank(each[1][0]))[:beam]
        for state, (costs, paths) in shorter:
            if np.isfinite(costs[-1]):
                ends = [end for _, end in paths[-1]]
                yield Line(float(costs[-1]), [stage for stage, _ in paths[-1]], [0, *ends])
            for stage, table, after in choices(state):
                options = combine(costs[:, None], table)
                starts, least = options.argmin(axis=0).tolist(), options.min(axis=0)
                best, kept = reached.setdefault(after, (np.full(places, np.inf), [()] * places))
                for place in np.flatnonzero(least < best).tolist():
                    kept[place] = (*paths[starts[place]], (stage, place))
                np.minimum(best, least, out=best)


def balance(
    tables: Sequence[Floats], places: Places, combine: Combine = SLOWEST
) -> Line[int] | None:
    """The best cuts for stages with these costs, or None if every choice costs infinitely much."""
    best = _lowest_priced(tables, places.price, combine)
    tidy = _lowest_priced([np.where(places.tidy, t, np.inf) for t in tables], places.price, combine)
    return tidy if best and tidy and tidy.cost <= best.cost * _TIDY_SLACK else best


def balance_linked(
    tables: Sequence[Floats], links: Sequence[Floats], places: Places, combine: Combine = SLOWEST
) -> Line[int] | None:
    """Like `balance`. `links` has the cost from each stage to the next, at each place."""
    linked = [tables[0], *(combine(t, c[:, None]) for t, c in zip(tables[1:], links, strict=True))]
    best = balance(linked, places, combine)
    if best is None or combine is TOTAL or not np.any(links):
        return best
    # Where a link sets the pace, many cuts are as good. Of those, this evens the stages out.
    limit = best.cost * SLACK
    fitting = [np.where(each <= limit, t, np.inf) for each, t in zip(linked, tables, strict=True)]
    return balance(fitting, places)


def _beam_rank(costs: Floats) -> tuple[int, float]:
    furthest = int(np.flatnonzero(np.isfinite(costs)).max(initial=0))
    return -furthest, costs[furthest]


def _lowest_priced(tables: Sequence[Floats], price: Floats, combine: Combine) -> Line[int] | None:
    """Of all the ways in which no stage is dearer than in the best, the one of the lowest price."""
    best = _cheapest(tables, combine)
    if best is None or combine is TOTAL:
        return best
    priced = _cheapest([np.where(t <= best.cost * SLACK, price, np.inf) for t in tables], TOTAL)
    return priced and priced._replace(cost=best.cost)


def _cheapest(tables: Sequence[Floats], combine: Combine) -> Line[int] | None:
    in_order = {k: [(k, table, k + 1)] for k, table in enumerate(tables)}
    lines = search(0, lambda k: in_order.get(k, []), len(tables[0]), combine)
    return next((line for line in lines if len(line.stages) == len(tables)), None)
