"""`verify` on quantized models."""

import json

import numpy as np
import pytest

from stageline.pipeline.probe.trace import trace
from tests.support.models import floats
from tests.support.serving import write_config

pytestmark = pytest.mark.opencl

LAYER = """g (float[64,64] x) => (a, y) {
    a = com.example.Before(x)  q, scale, zero = DynamicQuantizeLinear(a)
    p = MatMulInteger(q, w, zero)  f = Cast<to=1>(p)
    b = Mul(f, scale)  y = com.example.After(b) }"""


@pytest.fixture
def verify(command, model, tmp_path):
    """`before` and `after` are what the GPU computes, in place of x, around the quantized layer."""

    def report(before="x", after="x", **keys):
        (tmp_path / "ops.py").write_text(
            "from stageline.pipeline import elementwise\n"
            f"before = elementwise('com.example.Before', {before!r})(lambda x: x)\n"
            f"after = elementwise('com.example.After', {after!r})(lambda x: x)\n"
        )
        path = model(LAYER, w=(floats(64, 8) * 10).astype(np.int8))
        config = {"model": str(path), "ops": ["ops.py"], "stages": [{"device": "opencl"}], **keys}
        return json.loads(command("verify", write_config(tmp_path, config), "--json").stdout)

    return report


def test_a_rounding_that_goes_the_other_way_is_no_fault(verify):
    stages = [{"device": "opencl", "until": "q"}, {}]
    report = verify(before="x + 5e-5f * sin(99 * x)", stages=stages)
    results = [(each["tensor"], each["tolerance"]) for each in report["tensors"][-3:]]
    assert report["passed"] and results == [("a", 1e-4), ("y", 1e-4), ("y", 5e-2)]


@pytest.mark.parametrize(("fault", "blamed"), [("before", "a"), ("after", "y")])
def test_a_slightly_wrong_kernel_beside_dynamic_quantization_is_found(verify, fault, blamed):
    assert verify(**{fault: "x * 1.001f"})["first_wrong"]["tensor"] == blamed


def test_wrong_quantization_is_found_though_the_reference_goes_on_from_it(verify, monkeypatch):
    def three_steps_off(*arguments, **settings):
        steps = trace(*arguments, **settings)
        if "q" in steps[0].outputs:
            steps[0].outputs["q"] = steps[0].outputs["q"] // 4 * 4
        return steps

    monkeypatch.setattr("stageline.pipeline.tools.verify.trace", three_steps_off)
    rows = {each["tensor"]: each for each in verify()["tensors"]}
    assert (rows["q"]["difference"], rows["q"]["agrees"]) == (3 / 255, False)


def test_an_exact_product_passes_where_onnx_runtime_saturates(command, model, tmp_path):
    path = model("g (uint8[1,8] x) => (y) { y = MatMulInteger(x, w) }", w=np.int8([[127]] * 8))
    config = {"model": str(path), "devices": ["opencl"], "sample": {"x": [[255] * 8]}}
    assert command("verify", write_config(tmp_path, config)).returncode == 0
