import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from stageline.pipeline import ConfigError, StageError
from stageline.pipeline.difference import difference
from stageline.pipeline.stages import cpu
from tests.backends import Loaded
from tests.models import floats, reference
from tests.serving import COMMAND

needs_bf16 = pytest.mark.skipif(
    "_bf16" not in cpu._CPUINFO.read_text(), reason="this processor has no bf16 instructions"
)


@pytest.fixture
def encoder(model):
    return model(
        "g (int64[N,T] ids) => (float[N,T,512] y, int64[N,T] far) <int64 big = {5000000000}>"
        "{ x = Gather(table, ids) h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)"
        "  far = Add(ids, big) }",
        table=floats(50, 512),
        w=floats(512, 512, seed=1),
        v=floats(512, 512, seed=2),
    )


def ids(*shape):
    return {"ids": np.random.default_rng(0).integers(50, size=shape)}


@needs_bf16
def test_floats_are_close_and_integers_exact_at_every_shape(encoder):
    with closing(Loaded("cpu", encoder, precision="bf16")) as stage:
        for shape in (1, 8), (1, 8), (1, 9), (3, 9), (1, 8):
            (y, far), (right, exact) = stage(ids(*shape)), reference(encoder, ids(*shape))
            assert 1e-4 < difference(y, right) < 2e-2
            np.testing.assert_array_equal(far, exact, strict=True)
    assert stage.modes[1] == stage.modes[-1] == "replay"
    assert not any(
        "telemetry" in name for name, loaded in sys.modules.items() if loaded and "openvino" in name
    )


@needs_bf16
def test_an_index_out_of_range_fails_as_in_fp32(encoder, start):
    pipeline = start({"model": encoder, "stages": [{"precision": "bf16"}] * 2, "sample": ids(1, 8)})
    with pytest.raises(StageError, match="out of data bounds"):
        pipeline.infer({"ids": [[50]]})
    assert difference(pipeline.infer(ids(2, 3))[0], reference(encoder, ids(2, 3))[0]) < 2e-2


@needs_bf16
def test_plan_takes_it_when_allowed_and_verify_accepts_it(encoder, tmp_path):
    def run(*arguments):
        command = [*COMMAND, *arguments, "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    flags = "--devices cpu --shape ids=1x512 --goal latency --allow bf16"
    (stage,) = run("plan", encoder, *flags.split())["layouts"][0]["config"]["stages"]
    assert stage["precision"] == "bf16"
    assert run("verify", "pipeline.yaml")["tolerance"] == 0.05


def test_a_processor_without_the_instructions_is_refused(encoder, start, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text("model name : Old Faithful\nflags : avx2 avx512f\n")
    monkeypatch.setattr(cpu, "_CPUINFO", tmp_path / "cpuinfo")
    with pytest.raises(ConfigError, match=r"stage0.*AVX512-BF16 or AMX.*Old Faithful has neither"):
        start({"model": encoder, "stages": [{"precision": "bf16"}]})
