"""What only the CUDA back end has: libraries, and copies that overlap."""

from contextlib import closing

import pytest

from stageline.pipeline.kernels.program import LibraryCall
from stageline.pipeline.stages.gpu import tuner
from stageline.pipeline.stages.gpu.driver import Unsuited
from stageline.pipeline.stages.stage import ArrayOutputs
from tests.pipeline.kernels.cases import case, run_together, weight
from tests.pipeline.kernels.catalogue import FUSED
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same, floats

pytestmark = pytest.mark.parametrize("kind", GPU_KINDS[1:])

DOUBLE = "g (float[N] x) => (float[N] y) { y = Add(x, x) }"
PRODUCTS = [
    case("p = MatMul(x, w) a = Add(p, b) y = Relu(a)", x=(2, 9, 24), w=weight(24, 40), b=(40,)),
    case("Gemm<transA=1, transB=1>(a, b)", a=(8, 3), b=(5, 8)),
    case("y1 = MatMul(v, m) y2 = MatMul(m, v)", v=(5,), m=(2, 5, 5)),
    case("MatMul(a, b)", a=(2, 1, 4, 5), b=(3, 5, 2)),
    case("s = Slice(a, one, end) y = MatMul(s, b)", a=(5, 3), b=(3, 2), one=[1], end=[9]),
    case("Conv<group=2>(x, w)", x=(2, 16, 3, 3), w=weight(16, 8, 1, 1)),
    case("Conv<strides=[2]>(x, w)", x=(1, 8, 9), w=weight(8, 8, 3)),
    case(
        "c = Conv<group=2, pads=[1,0,2,1], dilations=[1,2]>(x, w, b) y = Relu(c)",
        x=(2, 16, 6, 7),
        w=weight(16, 8, 3, 2),
        b=(16,),
    ),
    FUSED[-2][1],
]


def favour(monkeypatch, *names):
    """Returns the list to which each winner is added."""
    winners = []

    def fastest(trials):
        winners.append(next((name for name in names if name in trials), next(iter(trials))))
        return winners[-1]

    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    monkeypatch.setattr(tuner, "_fastest", fastest)
    return winners


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 5e-3), ("fp16", 5e-3)]
)
def test_the_libraries_compute_inside_the_graph(
    kind, precision, tolerance, tmp_path, monkeypatch, caplog
):
    winners = favour(monkeypatch, "library", "apart")
    assert run_together(kind, PRODUCTS, tmp_path, tolerance, precision=precision) == ({}, {})
    assert set(winners) == {"library", "apart", "graph of kernels"}
    assert caplog.text == ""


def by_library(stage, each):
    """The nodes that a library computes."""
    assert_same(stage(each.feeds), each.answers())
    loaded, _ = stage.stage.segments[0].prepare(list(each.feeds.values()))
    return [x.nodes[0] for x in loaded.program.launches if isinstance(x, LibraryCall)]


def test_a_product_that_the_library_refuses_falls_back_alone(kind, tmp_path, monkeypatch, caplog):
    favour(monkeypatch, "library")
    each = case("y1 = MatMul(a, w) y2 = MatMul(b, w)", a=(10, 16), b=(9, 16), w=weight(16, 16))
    with closing(Loaded(kind, each.save(tmp_path))) as stage:
        bind = stage.gpu.driver.bind_library

        def even_rows_only(product, *regions):
            if product.out.shape[2] % 2:
                raise Unsuited("odd rows")
            return bind(product, *regions)

        stage.gpu.driver.bind_library = even_rows_only
        assert by_library(stage, each) == ["y1"]
    assert caplog.text.count("node 'y2': odd rows") == 1


def test_a_product_with_gaps_is_not_tuned_for_one_without(kind, tmp_path, monkeypatch):
    favour(monkeypatch, "library")
    each = case(
        "s = Slice(a, zero, end, one, two) y1 = MatMul(s, w) y2 = MatMul(b, w)",
        a=(8, 32),
        b=(8, 16),
        w=weight(16, 16),
        zero=[0],
        end=[32],
        one=[1],
        two=[2],
    )
    with closing(Loaded(kind, each.save(tmp_path))) as stage:
        assert by_library(stage, each) == ["y2"]


@pytest.mark.parametrize("tile", ["64x64", "128x128", "8x16"])
def test_each_tile_gives_the_same(kind, tile, tmp_path, monkeypatch):
    winners = favour(monkeypatch, tile)
    each = case(
        "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)", x=(1, 3, 12, 11), w=weight(130, 3, 3, 3)
    )
    assert run_together(kind, [each], tmp_path) == ({}, {})
    assert tile in winners


@pytest.mark.parametrize("way", ["graph of kernels", "graph with copies"])
def test_each_way_to_record_reads_each_runs_input(kind, way, model, monkeypatch, caplog):
    winners = favour(monkeypatch, way)
    with closing(Loaded(kind, model(DOUBLE))) as stage:
        for seed in 1, 2, 1, 3:
            assert_same(stage({"x": floats(5, seed=seed)}), [floats(5, seed=seed) * 2])
    assert (winners, caplog.text) == ([way], "")


def test_the_next_request_is_uploaded_while_this_one_computes(kind, model):
    sizes = [300_000, 300_000, 900_000, 300_000, 300_000, 300_000]
    requests = [[floats(size, seed=seed)] for seed, size in enumerate(sizes)]
    expected = [x * 2 for (x,) in requests]
    promised = [*requests[1:4], [floats(7)], requests[5], None]  # one is promised and never comes
    early, kept = [], ArrayOutputs()
    with closing(Loaded(kind, model(DOUBLE))) as loaded:
        staging = loaded.gpu.driver._staging
        for request, upcoming, right in zip(requests, promised, expected, strict=True):
            early.append(staging._waiting is request)
            loaded.stage.run(request, kept, lambda upcoming=upcoming: upcoming)
            assert_same(kept.arrays, [right])
    assert early[5] and not early[4]
