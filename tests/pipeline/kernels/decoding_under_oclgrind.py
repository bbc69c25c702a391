"""Run by test_decoding.py, in a process whose OpenCL driver is Oclgrind."""

from contextlib import closing

import pytest

from stageline.pipeline.kernels.codegen import panels
from stageline.pipeline.stages.gpu.tuner import Tuner
from stageline.pipeline.stages.step import Row
from tests.pipeline.kernels.cases import run_together
from tests.pipeline.kernels.decoding import FEW_ROWS, PAST_THE_END
from tests.pipeline.kernels.under_oclgrind import a_block_for_each_buffer, findings, tiles
from tests.support import decoders
from tests.support.backends import Loaded

__all__ = ["a_block_for_each_buffer", "tiles"]


def test_a_length_or_a_position_past_the_end_touches_nothing(tiles, tmp_path, capfd):
    for each in PAST_THE_END:
        with pytest.raises(IndexError, match=r"does not fit its cache|is past the"):
            Loaded("opencl", each.save(tmp_path))(each.feeds)
    assert findings(capfd) == ""


def test_products_of_few_rows(tmp_path, capfd, monkeypatch):
    most = f"{max(panels.SLICES)} slices"
    monkeypatch.setattr(Tuner, "choose", lambda _, task, refused: task.candidates[most]())
    assert run_together("opencl", FEW_ROWS, tmp_path, runs=1, capture=False) == ({}, {})
    assert findings(capfd) == ""


@pytest.mark.parametrize(("family", "precision"), [("fused", "fp16"), ("standard", "fp32")])
def test_a_cache_is_filled_to_its_last_place(family, precision, tiles, tmp_path, capfd):
    model = decoders.write_decoder(tmp_path, family, precision="int4", layers=1, context=2)
    settings = {"capture": False, "precision": precision}
    with closing(decoders.OneStage("opencl", model, rows=5, context=2, **settings)) as stage:
        for past in 0, 1:  # a sixth row fills the batch up
            stage.step([Row(place, past, past + 1, past) for place in range(5)], [[7]] * 5, width=2)
        with pytest.raises(IndexError, match="does not fit the cache"):
            stage.step([Row(4, 2, 3, 2)], [[7]], width=2)
    assert findings(capfd) == ""
