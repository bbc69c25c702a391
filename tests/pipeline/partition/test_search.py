from itertools import combinations, pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stageline.pipeline.partition.places import Places
from stageline.pipeline.partition.search import SLACK, TOTAL, balance


def table(costs):
    before = np.cumsum([0.0, *costs])
    return np.where(np.tri(len(before)), np.inf, before[None] - before[:, None])


def places(prices):
    return Places(
        np.arange(len(prices) + 2), np.array([0, *prices, 0]), np.ones(len(prices) + 2, bool)
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(2, 7), st.integers(2, 4), st.data())
def test_it_finds_what_trying_every_cut_finds(nodes, stages, data):
    def numbers(count, top):
        return data.draw(st.lists(st.integers(0, top), min_size=count, max_size=count))

    tables, where = (
        [table(numbers(nodes, 40)) for _ in range(stages)],
        places(numbers(nodes - 1, 3)),
    )
    options = {
        (0, *cuts, nodes): [
            t[run] for t, run in zip(tables, pairwise([0, *cuts, nodes]), strict=True)
        ]
        for cuts in combinations(range(1, nodes), stages - 1)
    }
    found = balance(tables, where)
    if not options:
        assert found is None
        return
    best = min(map(max, options.values()))
    good = {
        b: where.price[list(b)].sum() for b, costs in options.items() if max(costs) <= best * SLACK
    }
    assert good[tuple(found.bounds)] == min(good.values())
    assert balance(tables, where, TOTAL).cost == min(map(sum, options.values()))


def test_a_slightly_worse_cut_wins_if_fewer_tensors_cross_it():
    assert balance([table([1000, 5, 1005])] * 2, places([1, 3])).bounds == [0, 1, 3]
    assert balance([table([1000, 50, 1050])] * 2, places([1, 3])).bounds == [0, 2, 3]
