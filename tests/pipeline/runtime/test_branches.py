"""Stages that do not depend on each other, in real processes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stageline.pipeline import StageError
from tests.support.observe import eventually, metric, paused, pids, runs, settled

DIAMOND = """g (int64[N] i) => (y) <int64 one = {1}> {
    fork = Add(i, one) left = Gather(table, fork) right = Mul(fork, fork) y = Add(left, right) }"""


@pytest.fixture
def diamond(start, model):
    """It gives 10 * j + j * j, where j = i + 1. The left branch fails unless j < 1000."""
    path = model(DIAMOND, table=10 * np.arange(1000))
    stages = [
        *({"name": name, "until": name} for name in ("fork", "left", "right")),
        {"name": "join"},
    ]
    return start({"model": str(path), "stages": stages})


@pytest.mark.parametrize(("slow", "quick"), [(1, "right"), (2, "left")])
def test_either_branch_runs_while_the_other_stands_still(diamond, slow, quick):
    with ThreadPoolExecutor() as pool:
        with paused(pids(diamond)[slow]):
            answer = pool.submit(diamond.infer, {"i": [2]})
            eventually(lambda: runs(diamond, quick) == 1)
            assert runs(diamond, "join") == 0
        assert answer.result()[0] == 39


def test_a_failure_or_a_death_in_any_stage_touches_no_other_request(diamond):
    victims = dict(zip((100, 300, 500, 700), pids(diamond), strict=True))
    items = ({"i": [5000 if n % 90 == 7 else n]} for n in range(900))
    for n, answer in zip(range(900), diamond.stream(items, return_errors=True), strict=True):
        if n % 90 == 7:
            assert isinstance(answer, StageError) and answer.stage == "left"
        else:
            assert answer[0] == (n + 1) * (n + 11)
        if n in victims:
            os.kill(victims[n], signal.SIGKILL)
    assert runs(diamond, "left") == runs(diamond, "join") == 890
    assert metric(diamond.metrics(), "worker_restarts_total") == 4


def test_a_request_that_is_cancelled_in_one_branch_never_reaches_the_join(diamond):
    with paused(pids(diamond)[1]):
        with pytest.raises(TimeoutError):
            diamond.infer({"i": [2]}, timeout=0.2)
        assert not settled(diamond), "the paused worker still has its ticket"
    assert diamond.infer({"i": [3]})[0] == 56
    assert runs(diamond, "join") == 1
