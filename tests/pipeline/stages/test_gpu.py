"""Tuning, the cache, precision and memory on the GPU back ends."""

import gc
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

from stageline.pipeline.core import cache
from stageline.pipeline.core.difference import difference
from stageline.pipeline.stages.gpu import tuner
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same, floats, reference

pytestmark = pytest.mark.parametrize("kind", GPU_KINDS)

LAYER = "g (float[N,24] x) => (y) { p = MatMul(x, w)  r = Relu(p)  y = Transpose(r) }"


@pytest.fixture
def layer(model):
    return model(LAYER, w=floats(24, 40) / 4)


def run_once(kind, path, forbidden=()):
    with closing(Loaded(kind, path)) as stage:
        for name in forbidden:
            setattr(stage.gpu.driver, name, None)
        feeds = {"x": floats(9, 24)}
        assert_same(stage(feeds), reference(path, feeds))


def test_a_second_start_compiles_and_tunes_nothing(kind, layer, monkeypatch):
    timed, fastest = [], tuner._fastest
    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    monkeypatch.setattr(tuner, "_fastest", lambda trials: timed.append(trials) or fastest(trials))
    run_once(kind, layer)
    assert len(timed[0]) > 2
    timed.clear()
    run_once(kind, layer, forbidden=["compile"])
    assert not timed


def test_damaged_entries_are_rebuilt(kind, layer, monkeypatch):
    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    run_once(kind, layer)
    entries = sorted(cache.folder("").glob("*/*"), key=lambda path: path.stat().st_size)
    for path in entries[0], *entries[-2:]:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    for path in cache.folder("measurements").iterdir():
        path.write_bytes(b"")
    run_once(kind, layer)
    run_once(kind, layer, forbidden=["compile"])


def test_a_candidate_that_computes_something_else_cannot_win(kind, layer, monkeypatch, caplog):
    from stageline.pipeline.kernels.codegen import tiles

    def first_is_right(group, tile, tiled=tiles.tiled):
        launch = tiled(group, tile)
        right = tile in (tiles.GPU_TILES[0], tiles.SERIAL_TILES[0])
        return launch if right else type(launch)(**vars(launch) | {"groups": 1})

    monkeypatch.setattr("stageline.pipeline.kernels.codegen.products.tiled", first_is_right)
    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    monkeypatch.setattr(tuner, "_fastest", min)
    run_once(kind, layer)
    assert "x16 is not exact enough" in caplog.text


def test_half_precision_is_close_but_not_the_same(kind, layer):
    feeds = {"x": floats(9, 24)}
    with closing(Loaded(kind, layer, precision="fp16")) as stage:
        (found,) = stage(feeds)
    assert 1e-5 < difference(found, *reference(layer, feeds)) < 3e-3


def test_memory_is_flat_over_many_shapes_and_weights_are_there_once(kind, layer, monkeypatch):
    monkeypatch.setattr("stageline.pipeline.stages.captures.MAX_CAPTURES", 8)
    monkeypatch.setattr(tuner, "_fastest", min)
    with closing(Loaded(kind, layer)) as stage:
        stage({"x": floats(300, 24)})
        stage.gpu.driver.allocate = stage.gpu.driver.compile = None
        held = []
        tracemalloc.start()
        try:
            for shapes in range(10, 40), range(40, 110):
                for rows in *shapes, *range(2, 10):  # so that the same captures are held each time
                    stage({"x": floats(rows, 24)})
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert held[1] - held[0] < 100_000


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_a_weight_that_shapes_slice_or_expand_is_there_once(kind, precision, tolerance, model):
    path = model(
        """g (float[N,2,24] x) => (y) {
        n = Shape<end=1>(x)  s = Concat<axis=0>(n, square)  e = Expand(w, s)  p = MatMul(x, e)
        rows = Slice(table, zero, n)  u = Unsqueeze(rows, one)  y = Add(p, u) }""",
        w=floats(24, 24),
        table=floats(9, 24),
        square=np.array([24, 24]),
        zero=np.array([0]),
        one=np.array([1]),
    )
    with closing(Loaded(kind, path, precision=precision)) as stage:
        for batch in range(2, 6):
            feeds = {"x": floats(batch, 2, 24)}
            assert_same(stage(feeds), reference(path, feeds), tolerance)
        assert len(stage.gpu._memories) == 2


def test_running_out_of_memory_fails_one_request_and_names_the_bytes(kind, model):
    path = model("g (float[N,1] x) => (y) { t = Transpose(x)  p = MatMul(x, t)  y = MatMul(p, x) }")
    with closing(Loaded(kind, path)) as stage:
        allocate = stage.gpu.driver.allocate
        stage.gpu.driver.allocate = lambda size: allocate(size if size < 45_000 else 1 << 60)
        for rows in 80, 100:  # the second fits only if the arena does not double
            assert_same(stage({"x": floats(rows, 1)}), reference(path, {"x": floats(rows, 1)}))
        with pytest.raises(MemoryError, match=r"cannot allocate 16\d,\d{3} bytes on the device"):
            stage({"x": floats(200, 1)})
        assert_same(stage({"x": floats(9, 1)}), reference(path, {"x": floats(9, 1)}))


def test_running_out_of_memory_drops_the_captures_of_every_segment(kind, model):
    path = model("g (float[N] x) => (y) { a = Relu(x)  b = Hardmax(a)  y = Neg(b) }")
    with closing(Loaded(kind, path)) as stage:
        stage({"x": floats(700)})
        allocate, last = stage.gpu.driver.allocate, stage.stage.segments[-1]
        stage.gpu.driver.allocate = lambda size: allocate(
            1 << 60 if last._captures._captures else size
        )
        assert_same(stage({"x": floats(900)}), reference(path, {"x": floats(900)}))


def test_dividing_an_integer_by_zero_fails_that_run_only(kind, model):
    with closing(
        Loaded(kind, model("g (int64[2] a, int64[2] b) => (y) { y = Div(a, b) }"))
    ) as stage:
        a = np.array([-7, -(2**63)])
        with pytest.raises(IndexError, match="division by zero"):
            stage({"a": a, "b": np.array([1, 0])})
        assert stage({"a": a, "b": np.array([2, -1])})[0].tolist() == [-3, -(2**63)]
