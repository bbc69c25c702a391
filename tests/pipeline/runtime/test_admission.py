import math

import pytest

from stageline.pipeline.runtime.admission import AdmissionQueue
from stageline.pipeline.runtime.request import Request


@pytest.mark.parametrize(
    ("deadlines", "order"),
    [
        ([math.inf, 100, math.inf, 100], [0, 1, 2, 3]),
        ([19, 100, 100, 100], [3, 2, 1, 0]),
        ([math.inf, 19, 100, 100], [0, 3, 2, 1]),
    ],
)
def test_the_newest_goes_first_only_behind_one_whose_time_is_half_gone(deadlines, order):
    queue = AdmissionQueue()
    for tag, deadline in enumerate(deadlines):
        queue[Request([], print, deadline=deadline, tag=tag, arrived=0)] = None
    assert [queue.take(now=10).tag for _ in deadlines] == order
