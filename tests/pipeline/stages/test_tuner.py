"""Candidates that fail, during tuning and after it."""

import os
import sys
from contextlib import closing

import pytest

from stageline.pipeline.core import cache
from stageline.pipeline.kernels.codegen import products, tiles
from stageline.pipeline.kernels.program import LibraryCall
from stageline.pipeline.stages.gpu import tuner
from tests.pipeline.kernels.cases import case, run_together, weight
from tests.pipeline.stages.test_cuda import favour
from tests.support.backends import GPU_KINDS, Loaded, standin
from tests.support.models import assert_same, floats, reference

LAYER = "g (float[N,24] x) => (y) { y = MatMul(x, w) }"
FIRST_TILES = tiles.GPU_TILES[0], tiles.SERIAL_TILES[0]

each_kind = pytest.mark.parametrize("kind", GPU_KINDS)


@pytest.fixture
def layer(model, monkeypatch):
    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    return model(LAYER, w=floats(24, 40) / 4)


def check(stage, path, rows):
    """Runs twice, and says whether the library did the work."""
    for seed in 1, 2:
        feeds = {"x": floats(rows, 24, seed=seed)}
        assert_same(stage(feeds), reference(path, feeds))
    *_, (loaded, _) = stage.stage.segments[0]._captures._captures.values()
    return isinstance(loaded.program.launches[0], LibraryCall)


def fail(*_, **__):
    raise RuntimeError("a fault of the test's")


def break_tiles(monkeypatch, stage, step, but=FIRST_TILES):
    """Makes one step fail for the kernels of every tile but some."""
    driver, broken = stage.gpu.driver, set()

    def tiled(group, tile):
        launch = tiles.tiled(group, tile)
        broken.update([] if tile in but else [launch.kernel.name])
        return launch

    def compile_(text, works=driver.compile):
        return fail() if any(name in text for name in broken) else works(text)

    def bind(module, launch, arguments, works=driver.bind):
        if launch.kernel.name not in broken:
            return works(module, launch, arguments)
        return fail() if step == "bind" else None  # which cannot be launched

    monkeypatch.setattr(products, "tiled", tiled)
    driver.compile, driver.bind = (
        (compile_, driver.bind) if step == "build" else (driver.compile, bind)
    )


@each_kind
@pytest.mark.parametrize("step", ["build", "bind", "launch"])
def test_a_candidate_that_fails_drops_out(kind, step, layer, monkeypatch, caplog):
    with closing(Loaded(kind, layer)) as stage:
        break_tiles(monkeypatch, stage, step)
        check(stage, layer, 9)
    assert "is left out of tuning" in caplog.text


@each_kind
@pytest.mark.parametrize("step", ["build", "bind", "launch"])
def test_the_first_candidate_has_to_work(kind, step, layer, monkeypatch):
    with closing(Loaded(kind, layer)) as stage:
        break_tiles(monkeypatch, stage, step, but=())
        with pytest.raises(Exception, match=r"a fault of the test's|a launch failed"):
            check(stage, layer, 9)


@each_kind
@pytest.mark.parametrize("step", ["bind", "launch"])
def test_a_winner_on_record_that_fails_is_replaced(kind, step, layer, monkeypatch, caplog):
    monkeypatch.setattr(tuner, "_fastest", lambda trials: [*trials][:2][-1])
    with closing(Loaded(kind, layer)) as stage:
        check(stage, layer, 9)
    for expected in True, False:
        caplog.clear()
        with closing(Loaded(kind, layer)) as stage:
            break_tiles(monkeypatch, stage, step)
            check(stage, layer, 9)
        assert ("takes another way for node 'y'" in caplog.text) == expected


def test_a_candidate_that_fails_while_it_is_timed_does_not_win():
    assert tuner._fastest({"first": lambda: sum(range(100_000)), "second": fail}) == "first"
    with pytest.raises(RuntimeError):
        tuner._fastest({"first": fail, "second": int})


@pytest.mark.standin
@pytest.mark.parametrize("capture", [True, False])
def test_an_algorithm_that_fails_when_run_is_forgotten(capture, layer, monkeypatch, caplog):
    winners = favour(monkeypatch, "library")
    monkeypatch.setenv("STANDIN_FAILING_ROWS", "10")
    with closing(Loaded("cuda-standin", layer, capture=capture)) as stage:
        assert [check(stage, layer, rows) for rows in (9, 10, 11)] == [True, False, False]
    assert caplog.text.count("cublasLtMatmul failed with status 13") == 1
    winners.clear()
    with closing(Loaded("cuda-standin", layer, capture=capture)) as stage:
        assert (check(stage, layer, 9), winners) == (False, [])


@pytest.mark.standin
def test_an_algorithm_that_stops_working_is_left_in_a_known_shape_too(layer, monkeypatch):
    favour(monkeypatch, "library")
    with closing(Loaded("cuda-standin", layer, capture=False)) as stage:
        assert check(stage, layer, 9)
        monkeypatch.setenv("STANDIN_FAILING_ROWS", "9")
        assert not check(stage, layer, 9)


@pytest.mark.standin
def test_a_convolution_that_cudnn_cannot_execute_drops_out(tmp_path, monkeypatch, caplog):
    favour(monkeypatch, "library")
    monkeypatch.setattr(standin("cudnn").pygraph, "execute", fail)
    each = case("Conv<strides=[2]>(x, w)", x=(1, 8, 9), w=weight(8, 8, 3))
    assert run_together("cuda-standin", [each], tmp_path) == ({}, {})
    assert "'library' is left out of tuning: a launch failed: a fault" in caplog.text


@pytest.mark.standin
@pytest.mark.parametrize("on_record", [False, True])
def test_a_way_to_record_that_fails_leaves_the_other(on_record, layer, monkeypatch, caplog):
    favour(monkeypatch, "graph with copies")
    with closing(Loaded("cuda-standin", layer)) as stage:
        if on_record:
            check(stage, layer, 9)
        monkeypatch.setattr(standin("stageline.pipeline.stages.cuda.backend"), "CopiesInside", fail)
        check(stage, layer, 10)
    assert "'graph with copies' is left out" in caplog.text and "cannot record" not in caplog.text


@pytest.mark.standin
@pytest.mark.parametrize("call", ["bind_library", "allocate"])
def test_a_lost_context_is_not_a_failing_candidate(call, layer, monkeypatch):
    cuda = standin("cupy.cuda")

    def lose(*_):
        monkeypatch.setattr(cuda.Stream, "synchronize", lose)
        raise cuda.CUDARuntimeError("cudaErrorECCUncorrectable")

    monkeypatch.setattr(os, "_exit", sys.exit)
    with closing(Loaded("cuda-standin", layer)) as stage, pytest.raises(SystemExit):
        setattr(stage.gpu.driver, call, lose)
        check(stage, layer, 9)
    assert not [*cache.folder("measurements").glob("*")]
