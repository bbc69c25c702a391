"""Measured cuts on real devices."""

import re

import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.core import cache
from stageline.pipeline.planner import profiler
from tests.support.models import assert_same, floats, reference


@pytest.fixture
def layers(model):
    """Four layers of 1 MiB each."""
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(4))
    weights = {f"w{i}": floats(512, 512, seed=i) / 20 for i in range(4)}
    return model(f"g (float[N,512] x0) => (x4) {{ {body} }}", **weights)


def nodes(pipeline):
    return [stage["nodes"] for stage in pipeline.describe()["stages"]]


def test_cuts_fit_the_memory_first_and_measuring_stays_within_it(start, layers, monkeypatch):
    chunks, write = [], profiler.NodeProfiler._write
    monkeypatch.setattr(
        profiler.NodeProfiler, "_write", lambda *a: chunks.append(len(a[1])) or write(*a)
    )
    pipeline = start({"model": layers, "stages": [{"memory": "1.5MiB"}, {}]})
    assert nodes(pipeline) == [1, 3] and set(chunks) == {1}
    assert_same(pipeline.infer({"x0": floats(2, 512)}), reference(layers, {"x0": floats(2, 512)}))


def test_too_little_memory_is_refused_with_an_amount_that_works(start, layers):
    with pytest.raises(ConfigError, match="no cuts fit the memory") as refusal:
        start({"model": layers, "stages": [{"memory": "1.5MiB"}] * 2})
    enough = re.search(r"`memory: (\S+)`", str(refusal.value))[1]
    assert nodes(start({"model": layers, "stages": [{"memory": enough}] * 2})) == [2, 2]
    with pytest.raises(ConfigError, match=r"'stage0' has 3.0MiB of weights, but only 2.0MiB"):
        start({"model": layers, "stages": [{"until": "x3", "memory": "2MiB"}, {}]})


def test_more_stages_than_nodes_are_refused_before_anything_is_measured(start, layers, caplog):
    caplog.set_level("INFO", "stageline")
    with pytest.raises(ConfigError, match="cut into 4 at most; use fewer stages"):
        start({"model": layers, "devices": ["cpu"] * 5})
    assert "measuring" not in caplog.text


def test_measurements_are_kept_by_shape_and_made_again_if_damaged(start, layers, caplog):
    caplog.set_level("INFO", "stageline")

    def measures(rows):
        caplog.clear()
        start({"model": layers, "devices": ["cpu"] * 2, "shapes": {"x0": [rows, 512]}}).stop()
        return "measuring" in caplog.text

    assert [measures(1), measures(1), measures(2)] == [True, False, True]
    for file in cache.folder("measurements").iterdir():
        file.write_text('{"seconds": [1')
    assert measures(1)


@pytest.mark.opencl
def test_measured_cuts_keep_a_node_from_a_strict_device_that_cannot_run_it(start, model):
    stages = [{"device": "opencl", "strict": True}, {}]
    path = model("g (float[N] x) => (y) { a = Neg(x) b = Hardmax(a) c = Abs(b) y = Neg(c) }")
    assert nodes(start({"model": path, "stages": stages})) == [1, 3]
    path = model("g (float[N] x) => (y) { a = Hardmax(x) y = Neg(a) }")
    with pytest.raises(ConfigError, match=r"no cuts give.*stageline plan.*Hardmax node 'a'"):
        start({"model": path, "stages": stages})


@pytest.mark.opencl
def test_a_gpu_stage_folds_shapes_that_an_earlier_stage_worked_out(start, model):
    path = model(
        """g (float[N] x) => (y) <int64[1] two = {2}> {
        s = Shape(x)  a = Reshape(x, s)  h = Div(s, two)  z = ConstantOfShape(h)
        y = Concat<axis=0>(a, z) }"""
    )
    pipeline = start({"model": path, "stages": [{"until": "a"}, {"device": "opencl"}]})
    for size in 4, 9, 4:
        assert_same(pipeline.infer({"x": floats(size)}), reference(path, {"x": floats(size)}))
