"""Run by test_oclgrind.py, in a process whose OpenCL driver is Oclgrind."""

import re
from dataclasses import replace

import pytest

from stageline.pipeline.kernels import arena
from stageline.pipeline.kernels.codegen import attention, maps
from stageline.pipeline.kernels.program import first_candidate
from stageline.pipeline.stages.gpu.tuner import Tuner
from stageline.pipeline.stages.opencl.backend import probe
from tests.pipeline.kernels.cases import case, run_every_tile, run_together
from tests.pipeline.kernels.catalogue import BAD_INDICES, CASES, FUSED
from tests.support.backends import Loaded, treat_opencl_as


def findings(capfd):
    return re.sub(r"\d+ warnings? generated.\n", "", capfd.readouterr().err)


@pytest.fixture(autouse=True)
def a_block_for_each_buffer(monkeypatch):
    """Within the arena, Oclgrind would not see an overrun."""
    assert "Oclgrind" in probe()[0].name
    place = arena.place
    monkeypatch.setattr(arena, "place", lambda *given: replace(place(*given), offsets={}))
    monkeypatch.setattr(Tuner, "choose", lambda _, task, refused: first_candidate(task))


@pytest.fixture(params=["gpu", "cpu"])
def tiles(request, monkeypatch):
    return treat_opencl_as(request.param, monkeypatch)


def test_the_catalogue(tiles, tmp_path, capfd):
    assert run_together("opencl", CASES, tmp_path, runs=1, capture=False) == ({}, {})
    assert findings(capfd) == ""


def test_every_tile_in_half_precision(tiles, tmp_path, capfd):
    assert run_every_tile(tiles, tmp_path, "fp16") == ({}, {})
    assert findings(capfd) == ""


@pytest.mark.parametrize("each", BAD_INDICES, ids=lambda each: each.name)
def test_a_bad_index_stays_within_the_buffers(each, tiles, tmp_path, capfd):
    with pytest.raises(IndexError, match="out of bounds"):
        Loaded("opencl", each.save(tmp_path))(each.feeds)
    assert findings(capfd) == ""


def test_an_overrun_would_be_seen(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(maps, "_PARALLEL", maps._PARALLEL.replace(">= elements", "> elements"))
    run_together("opencl", [case("Neg(x)", x=(5,))], tmp_path, runs=1, capture=False)
    assert "Invalid write" in findings(capfd)


def test_a_race_would_be_seen(tmp_path, capfd, monkeypatch):
    launch = attention.launch
    monkeypatch.setattr(
        attention,
        "launch",
        lambda n, text, *rest: launch(n, text.replace("BARRIER;", "", 1), *rest),
    )
    run_together("opencl", [FUSED[-2][1]], tmp_path, runs=1, capture=False)
    assert "data race" in findings(capfd)
