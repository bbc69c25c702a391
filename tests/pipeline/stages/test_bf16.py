import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from benchmarks.workloads import MINILM, minilm
from stageline.pipeline import ConfigError, StageError
from stageline.pipeline.core.difference import difference
from stageline.pipeline.stages import cpu
from tests.support.backends import Loaded
from tests.support.models import floats, reference
from tests.support.serving import COMMAND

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
    assert stage.modes[1] == "replay"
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


@needs_bf16
def test_minilm_is_right_at_a_fixed_batch_of_one_and_around_a_bad_request(hub):
    hub(MINILM)
    (_, path, request), too_long = minilm(16), minilm(513).request
    with closing(Loaded("cpu", path, precision="bf16")) as stage:
        for _ in range(2):
            assert 1e-4 < difference(stage(request)[0], reference(path, request)[0]) < 2e-2
            with pytest.raises(Exception, match="broadcast"):
                stage(too_long)


@needs_bf16
@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) y = Squeeze(h)",
        "h = MatMul(x, w) y = Slice(h, last, most, zero, last)",
        "h = MatMul(x, w) y, rest = Split<num_outputs=2>(h)",
        "h = MatMul(x, w) s = Shape(h) y = Mul(s, huge)",
        "mask = Greater(x, five) h = MatMul(x, w) m = Where(mask, h, least) y = Softmax(m)",
    ],
)
def test_what_openvino_reads_in_its_own_way_comes_out_as_in_fp32(body, model):
    integers = {"last": [-1], "most": [2**63 - 1], "zero": [0], "huge": [5_000_000_000]}
    weights = {"w": floats(16, 16), "five": np.float32(5), "least": np.finfo(np.float32).min}
    path = model(f"g (float[N,16] x) => (y) {{ {body} }}", opset=18, **integers, **weights)
    with closing(Loaded("cpu", path, precision="bf16")) as stage:
        for rows, shift in (4, 9), (4, 0), (5, 0), (4, 0), (7, 0), (5, 0):
            feeds = {"x": floats(rows, 16) + shift}
            assert difference(stage(feeds)[0], reference(path, feeds)[0]) < 5e-2


@needs_bf16
def test_convolutions_that_swallow_a_batch_norm_are_still_cut_evenly(model, start):
    layer = "c{0} = Conv(x{0}, w{0}) x{1} = BatchNormalization(c{0}, one, one, one, one)"
    body = " ".join(layer.format(i, i + 1) for i in range(6))
    weights = {f"w{i}": floats(256, 256, 1, 1, seed=i) / 16 for i in range(6)}
    text = f"g (float[1,256,48,48] x0) => (x6) {{ {body} }}"
    path = model(text, one=np.ones(256, np.float32), **weights)
    first, _ = start({"model": path, "stages": [{"precision": "bf16"}] * 2}).describe()["stages"]
    assert 4 <= first["nodes"] <= 8
