import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stageline.pipeline.runtime.entrance import Entrance
from stageline.proto.waiting import Wait
from tests.observe import eventually


@pytest.mark.parametrize(
    ("seconds", "order"),
    [
        ([math.inf, 100, math.inf, 100], [0, 1, 2, 3]),
        ([0, 100, 100, 100], [3, 2, 1, 0]),
        ([math.inf, 0, 100, 100], [0, 3, 2, 1]),
    ],
)
def test_the_newest_goes_first_only_behind_one_whose_time_is_half_gone(seconds, order):
    entrance, entered, is_open = Entrance(lock := threading.Lock()), [], False

    def enter(i):
        def attempt():
            return (entered.append(i) or True) if is_open else None

        entrance.enter(attempt, Wait(30), time.monotonic() + seconds[i])

    with ThreadPoolExecutor(4) as threads:
        for i in range(4):
            threads.submit(enter, i)
            eventually(lambda i=i: len(entrance.line) > i)
        with lock:
            is_open = True
            entrance.invite()
    assert entered == order
