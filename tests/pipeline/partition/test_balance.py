from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from stageline.pipeline.partition.balance import SLACK, balance


def slowest(costs, cuts):
    return max(sum(costs[start:end]) for start, end in pairwise([0, *cuts, len(costs)]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.integers(0, 40), min_size=2, max_size=9), st.integers(2, 4), st.data())
def test_it_finds_what_trying_every_cut_finds(costs, parts, data):
    prices = data.draw(st.dictionaries(st.integers(1, len(costs) - 1), st.integers(0, 3)))
    options = list(combinations(sorted(prices), parts - 1))
    found = balance(costs, prices, parts)
    if not options:
        assert found is None
        return
    best = min(slowest(costs, cuts) for cuts in options)
    good = [cuts for cuts in options if slowest(costs, cuts) <= best * SLACK + 1e-9]
    assert tuple(found.cuts) in good
    assert sum(map(prices.get, found.cuts)) == min(sum(map(prices.get, cuts)) for cuts in good)


def test_a_slightly_worse_cut_wins_if_fewer_tensors_cross_it():
    assert balance([1000, 5, 1005], {1: 1, 2: 3}, 2).cuts == [1]
    assert balance([1000, 50, 1050], {1: 1, 2: 3}, 2).cuts == [2]
