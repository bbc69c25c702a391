import math
from itertools import combinations, pairwise, permutations

import numpy as np
import pytest

from stageline.pipeline.core.plan import Device
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.layouts import DeviceGroup, LayoutSearch, Overheads, Setting
from tests.support.models import floats

CPU, GPU, OTHER_GPU = Device("cpu"), Device("cuda"), Device("cuda", 1)
ONE = Setting(threads=1, batch=1)
OVERHEADS = Overheads(cores=2, request=0, run=0, worker=1e-3, hop=1e-3)
LAYER = 40 * 40 * 4


@pytest.fixture
def search(model):
    """Over four layers of equal weight."""
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(4))
    weights = {f"w{i}": floats(40, 40) for i in range(4)}
    loaded = load_model(str(model(f"g (float[N,40] x0) => (x4) {{ {body} }}", **weights)))

    def searching(*groups, goal="throughput", size=0):
        sizes = dict.fromkeys([*loaded.graph.inputs, *loaded.specs], size)
        costs = Costs(loaded.graph, loaded.graph.nodes, loaded.specs, sizes, [])
        return LayoutSearch(costs, groups, OVERHEADS, goal)

    return searching


def group(*devices, seconds=(1, 1, 1, 1), memory=math.inf, more=(), **speed):
    speed = {"cores": devices[0] == CPU} | speed
    return DeviceGroup(devices, memory, {ONE: Speed(seconds, **speed), **dict(more)})


def best(search):
    return [(*map(str, stage.devices), len(stage.nodes)) for stage in search.best_first()[0].stages]


def test_like_workers_are_replicas_until_the_model_does_not_fit(search):
    assert best(search(group(CPU, CPU))) == [("cpu", "cpu", 4)]
    assert best(search(group(CPU, CPU, memory=2 * LAYER))) == [("cpu", 2), ("cpu", 2)]
    assert not search(group(CPU, CPU, memory=LAYER)).best_first()


def test_each_device_gets_the_nodes_it_is_good_at_in_whichever_order_that_takes(search):
    cpu, gpu = group(CPU, seconds=(9, 9, 9, 1)), group(GPU, seconds=(1, 1, 1, 9))
    assert best(search(cpu, gpu)) == [("cuda:0", 3), ("cpu", 1)]
    assert best(search(cpu, gpu, goal="latency")) == [("cuda:0", 3), ("cpu", 1)]


def test_nodes_stay_away_from_a_device_that_cannot_run_them(search):
    gpus = group(GPU, OTHER_GPU, seconds=(0.1, math.inf, 0.1, 0.1))
    assert best(search(group(CPU), gpus)) == [("cuda:0", 1), ("cpu", 1), ("cuda:1", 2)]


def test_a_device_is_left_out_if_moving_the_tensors_costs_more_than_it_saves(search):
    gpu = group(GPU, seconds=(0.1,) * 4, seconds_per_byte=1)
    assert best(search(group(CPU), gpu, goal="latency", size=1)) == [("cuda:0", 4)]
    assert best(search(group(CPU), gpu, goal="latency", size=9)) == [("cpu", 4)]


def test_a_device_that_runs_on_the_same_cores_adds_nothing(search):
    on_the_cores = group(Device("opencl"), seconds=(2,) * 4, cores=2)
    assert best(search(group(CPU, CPU), on_the_cores)) == [("cpu", "cpu", 4)]


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_what_trying_every_order_and_cut_finds(search, seed):
    seconds = np.random.default_rng(seed).exponential(size=(3, 4))
    groups = [group(Device("cuda", i), seconds=own) for i, own in enumerate(seconds)]
    options = [
        [seconds[i, a:b].sum() + 1e-3 for i, (a, b) in zip(order, runs, strict=True)]
        for count in (1, 2, 3)
        for order in permutations(range(3), count)
        for runs in (pairwise([0, *cuts, 4]) for cuts in combinations((1, 2, 3), count - 1))
    ]
    for goal, combine in ("throughput", max), ("latency", sum):
        found = search(*groups, goal=goal).best_first()[0].seconds
        assert found == pytest.approx(min(map(combine, options)), rel=0.01)


def test_threads_and_batches_are_weighed_with_the_rest(search):
    more = {Setting(2, 1): Speed((0.6,) * 4, cores=2), Setting(1, 4): Speed((2,) * 4)}
    found = search(group(CPU, CPU, more=more))
    winner = found.best_first()[0]
    assert (winner.setting, winner.seconds) == ((1, 4), pytest.approx(1, rel=0.01))
    assert found.lower_bound() == pytest.approx(1)
    assert sorted(layout.setting for layout in found.plain()) == [(1, 1), (2, 1)]
    del more[1, 4]
    assert search(group(CPU, CPU, more=more), goal="latency").best_first()[0].setting == (2, 1)
