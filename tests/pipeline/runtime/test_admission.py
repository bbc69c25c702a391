import math
from types import SimpleNamespace

import pytest

from stageline.pipeline.runtime.admission import AdmissionQueue
from stageline.pipeline.runtime.request import Request


def queue_of(deadlines):
    queue = AdmissionQueue(())
    for tag, deadline in enumerate(deadlines):
        queue.add(Request([], print, deadline=deadline, tag=tag, arrived=0))
    return queue


def taking(seconds):
    return SimpleNamespace(is_in_time=lambda r, now, again=False: now + seconds <= r.deadline)


@pytest.mark.parametrize(
    ("deadlines", "order"),
    [
        ([math.inf, 100, math.inf, 100], [0, 1, 2, 3]),
        ([19, 100, 100, 100], [3, 2, 1, 0]),
        ([math.inf, 19, 100, 100], [0, 3, 2, 1]),
    ],
)
def test_the_newest_goes_first_only_behind_one_whose_time_is_half_gone(deadlines, order):
    queue = queue_of(deadlines)
    assert [queue.take(taking(0), None, now=10).tag for _ in deadlines] == order


def test_one_that_cannot_be_in_time_steps_aside_until_the_forecast_improves():
    queue = queue_of([30, 40, 100])
    assert queue.take(taking(50), None, now=0).tag == 2
    assert not queue.take(taking(50), None, now=0)
    assert queue.take(taking(35), None, now=0).tag == 1
    assert not queue.take(taking(35), None, now=0)
    assert [each.tag for each in queue] == [0]
