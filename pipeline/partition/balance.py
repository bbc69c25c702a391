"""Cuts a row of costs into parts so that the dearest part is as cheap as it can be."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

SLACK = 1.01  # cuts this close to the best are as good, since the costs are measurements


@dataclass(frozen=True)
class Balance:
    cuts: list[int]  # cut i falls just before costs[i]
    slowest: float


def balance(costs: Sequence[float], prices: Mapping[int, float], parts: int) -> Balance | None:
    """The best cuts among those in `prices`, or None if there are too few.

    Of all the ways to come within `SLACK` of the best, this is the one with the lowest total price.
    """
    if len(prices) < parts - 1:
        return None
    places = [0, *sorted(prices), len(costs)]
    sums = [0.0, *accumulate(costs)]
    before = [sums[place] for place in places]
    slowest = _lowest_limit(before, parts)
    chosen = _cheapest(before, [prices.get(place, 0) for place in places], parts, slowest * SLACK)
    return Balance([places[i] for i in chosen], slowest)


def _lowest_limit(before: Sequence[float], parts: int) -> float:
    """Bisect for the lowest limit under which parts, each as long as allowed, reach the end."""
    low, high = 0.0, before[-1]
    for _ in range(40):
        limit = (low + high) / 2
        reached = 0
        for _ in range(parts):
            reached = bisect_right(before, before[reached] + limit) - 1
        low, high = (low, limit) if reached == len(before) - 1 else (limit, high)
    return high


def _cheapest(
    before: Sequence[float], prices: Sequence[float], parts: int, limit: float
) -> list[int]:
    """The cheapest path of exactly `parts` steps from the first place to the last."""
    total = [0.0] + [math.inf] * (len(before) - 1)
    origins: list[list[int]] = []
    for _ in range(parts):
        step, origin = [math.inf] * len(before), [0] * len(before)
        window: deque[int] = deque()  # the places within one step, cheapest first
        for end in range(1, len(before)):
            while window and total[window[-1]] > total[end - 1]:
                window.pop()
            window.append(end - 1)
            while window and before[end] - before[window[0]] > limit:
                window.popleft()
            if window:
                step[end], origin[end] = total[window[0]] + prices[end], window[0]
        total = step
        origins.append(origin)

    path = [len(before) - 1]
    for origin in reversed(origins[1:]):
        path.append(origin[path[-1]])
    return path[:0:-1]
