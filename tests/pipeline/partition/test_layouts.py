import math
from itertools import combinations, pairwise, permutations
from pathlib import Path

import numpy as np
import pytest

from stageline.pipeline.core.plan import Cluster, Device, Host
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.layouts import DeviceGroup, Freedom, LayoutSearch
from stageline.pipeline.partition.network import LinkSpeed, Network
from stageline.pipeline.partition.prediction import Overheads, Predictor, Setting
from tests.support.models import floats

CPU, GPU, OTHER_GPU = Device("cpu"), Device("cuda"), Device("cuda", 1)
ONE = Setting(threads=1, batch=1)
OVERHEADS = Overheads(cores=2, request=0, run=0, worker=1e-3, hop=1e-3)
LAYER = 40 * 40 * 4
HOSTS = A, B, C, *_ = [Host(f"host{i}:1", Path()) for i in range(16)]


@pytest.fixture
def search(model):
    """Over four layers of equal weight."""
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(4))
    weights = {f"w{i}": floats(40, 40) for i in range(4)}
    loaded = load_model(str(model(f"g (float[N,40] x0) => (x4) {{ {body} }}", **weights)))

    def searching(*groups, goal="throughput", size=0, links=(), decoding=False, stages=()):
        """`size` is of every tensor, or of each."""
        values = [*loaded.graph.inputs, *(node.outputs[0] for node in loaded.graph.nodes)]
        sizes = dict(zip(values, np.broadcast_to(size, 5), strict=True))
        costs = Costs(loaded.graph, loaded.graph.nodes, loaded.specs, sizes, [])
        costs.decoding = decoding
        stages = stages or [Freedom(dict(enumerate(groups)))]
        return LayoutSearch(costs, stages, Predictor(OVERHEADS, Network(dict(links)), goal))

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


def on(*hosts, layers=2, **speed):
    return [group(Device("cpu", site=host), memory=layers * LAYER + 99, **speed) for host in hosts]


def linked(*hosts, delay=0, seconds_per_byte=0):
    return dict.fromkeys(permutations([None, *hosts], 2), LinkSpeed(delay, seconds_per_byte))


def seconds(search):
    return pytest.approx(search.best_first()[0].seconds, abs=0.01)


def test_delay_adds_to_latency_and_only_the_rate_bounds_throughput(search):
    for rate, period in (0, 2), (1, 2), (5, 5):
        links = linked(A, B, delay=10, seconds_per_byte=rate)
        assert seconds(search(*on(A, B), links=links, size=1)) == period
        assert seconds(search(*on(A, B), links=links, size=1, goal="latency")) == 34 + 3 * rate


def test_stages_on_one_host_need_no_link_between_them(search):
    gpus = [group(Device("cuda", i, A), memory=2 * LAYER + 99) for i in range(2)]
    links, size = linked(A, delay=10, seconds_per_byte=1), [0, 9, 9, 9, 0]
    assert seconds(search(*gpus, links=links, size=size)) == 2
    assert seconds(search(*gpus, links=links, size=size, goal="latency")) == 24


def test_what_is_relayed_takes_two_links_and_shares_the_fronts_port(search):
    links = {e: s for e, s in linked(A, B, delay=10, seconds_per_byte=5).items() if None in e}
    assert seconds(search(*on(A, B), links=links, size=1)) == 10
    assert seconds(search(*on(A, B), links=links, size=1, goal="latency")) == 4 + 4 * 15


def test_stages_in_a_cluster_are_always_relayed():
    ray = Cluster("auto", ())
    assert Network(linked(ray)).route((ray, ray)) == [(ray, None), (None, ray)]


def test_a_slow_link_moves_the_cut_only_if_that_helps(search):
    def cut(size):
        found = search(*on(A, B, layers=3), links=linked(A, B, seconds_per_byte=1), size=size)
        return len(found.best_first()[0].stages[0].nodes)

    assert [cut([0, 9, 9, 1, 0]), cut([0, 9, 2, 1, 0]), cut([0, 9, 9, 9, 0])] == [3, 2, 2]


def test_a_decoding_step_waits_for_its_way_round_the_hosts(search):
    links = linked(A, B, delay=100) | {(A, B): LinkSpeed(3, 0), (B, A): LinkSpeed(5, 0)}
    assert seconds(search(*on(A, B), links=links, decoding=True, goal="latency")) == 4 + 8
    assert seconds(search(*on(A, B), links=links, decoding=True)) == (4 + 8) / 2


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_the_best_way_through_any_links(search, seed):
    random = np.random.default_rng(seed)
    times, size = random.exponential(size=(3, 4)), random.uniform(0, 2, 5)
    links = {ends: LinkSpeed(*random.exponential(size=2)) for ends in linked(A, B, C)}
    groups = [on(host, seconds=own)[0] for host, own in zip(HOSTS, times, strict=False)]

    def latencies(order, bounds):
        way = pairwise([None, *(HOSTS[i] for i in order), None])
        for ends, place in zip(way, bounds, strict=True):
            yield links[ends].delay + links[ends].seconds_per_byte * size[place]
        for i, (a, b) in zip(order, pairwise(bounds), strict=True):
            yield times[i, a:b].sum() if b - a <= 2 else math.inf

    least = min(
        sum(latencies(order, [0, *cuts, 4]))
        for count in (2, 3)
        for order in permutations(range(3), count)
        for cuts in combinations((1, 2, 3), count - 1)
    )
    assert seconds(search(*groups, links=links, size=size, goal="latency")) == least


def test_among_sixteen_hosts_it_finds_those_that_are_well_linked(search):
    way = tuple(pairwise([None, *HOSTS[13:0:-4], None]))
    links = linked(*HOSTS, delay=9, seconds_per_byte=9) | dict.fromkeys(way, LinkSpeed(0, 0))
    for goal in "throughput", "latency":
        found = search(*on(*HOSTS, layers=1), links=links, size=1, goal=goal)
        assert found.best_first()[0].hops == way


def test_written_stages_keep_their_number_their_devices_and_their_replicas(search):
    cpus, gpu = group(CPU, CPU, CPU), group(GPU, seconds=(0.01,) * 4)
    free, on_cpu = Freedom({0: cpus, 1: gpu}, divisible=False), Freedom({0: cpus}, 1, 2, False)
    assert best(search(stages=[free])) == [("cuda:0", 4)]
    assert best(search(stages=[on_cpu, free])) == [("cpu", "cpu", 1), ("cuda:0", 3)]
    for layout in search(stages=[free] * 3).best_first():
        devices = [device for stage in layout.stages for device in stage.devices]
        assert len(layout.stages) == 3 and devices.count(GPU) <= 1 and devices.count(CPU) <= 3
