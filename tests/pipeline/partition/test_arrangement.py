import pytest

from stageline.pipeline.core.plan import CPU, Device
from stageline.pipeline.partition.arrangement import Arranger
from stageline.pipeline.partition.network import Network
from stageline.pipeline.partition.prediction import Overheads, Predictor, Setting, StageLayout

GPU = Device("cuda")
IN_LINE, SIDE_BY_SIDE = [[], [0]], [[], []]


def best(goal, sources, *pieces, room=()):
    """On two cores. An option is its devices, its seconds and the cores that a run keeps busy."""
    predictor = Predictor(Overheads(2, 0, 0, 0, 0), Network(), goal)
    options = [
        [predictor.layout([StageLayout(*each, memory=1)], Setting(1, 1), [0, 0]) for each in own]
        for own in pieces
    ]
    found = Arranger(tuple(map(frozenset, sources)), predictor, dict(room)).arrange(options)[0]
    chosen = [own.index(layout) for own, layout in zip(options, found.layouts, strict=True)]
    return chosen, pytest.approx(found.seconds)


def on_either(cpu, gpu):
    return [((CPU,), cpu, 1), ((GPU,), gpu, 0)]


def test_models_share_a_gpu_only_while_that_beats_the_cpu():
    assert best("throughput", IN_LINE, on_either(9, 2), on_either(5, 2)) == ([1, 1], 4)
    assert best("throughput", IN_LINE, on_either(9, 2), on_either(3, 2)) == ([1, 0], 3)
    assert best("latency", IN_LINE, on_either(9, 2), on_either(3, 2)) == ([1, 1], 4)


def test_models_that_do_not_fit_together_are_parted():
    pieces = on_either(9, 2), on_either(5, 2)
    assert best("throughput", IN_LINE, *pieces, room={GPU: 1}) == ([1, 0], 5)


def test_only_the_slowest_piece_gets_replicas():
    def function(seconds):
        return [((CPU, CPU), seconds, 0), ((CPU,), seconds, 0)]

    assert best("throughput", IN_LINE, function(1), function(8)) == ([1, 0], 4)


def test_branches_overlap_unless_they_want_the_same_device_or_cores():
    assert best("latency", SIDE_BY_SIDE, on_either(9, 2), on_either(3, 2)) == ([1, 0], 3)
    assert best("latency", SIDE_BY_SIDE, on_either(9, 2), on_either(5, 2)) == ([1, 1], 4)
    one_core, both = [((CPU,), 4, 1)], [((CPU,), 3, 2)]
    assert best("latency", SIDE_BY_SIDE, one_core, one_core) == ([0, 0], 4)
    assert best("latency", SIDE_BY_SIDE, both, both) == ([0, 0], 6)


@pytest.mark.parametrize("goal", ["throughput", "latency"])
@pytest.mark.parametrize("fixed", [False, True])
def test_pieces_spread_over_gpus_that_are_alike(goal, fixed):
    predictor, gpus = Predictor(Overheads(2, 0, 0, 0, 0), Network(), goal), (GPU, Device("cuda", 1))
    slow = StageLayout((GPU,), 3, 0, alike=gpus)
    quick = StageLayout((GPU,), 2, 0, alike=() if fixed else gpus)
    options = [[predictor.layout([each], Setting(1, 1), [0, 0])] for each in (slow, quick)]
    (found,) = Arranger((frozenset(),) * 2, predictor, {}).arrange(options)
    devices = tuple(layout.stages[0].devices[0] for layout in found.layouts)
    assert (devices, found.seconds) == (gpus[::-1] if fixed else gpus, 3)
