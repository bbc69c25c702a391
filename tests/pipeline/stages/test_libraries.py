"""Operator libraries for ONNX Runtime, with onnxruntime-extensions as a real one."""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.config.configure import configure
from tests.conftest import missing
from tests.support.models import assert_same, floats, parse
from tests.support.serving import build, stageline, write_config

TEXT = """g (string[N] text, float[N,4] x) => (string[N] loud, y) {
    loud = ai.onnx.contrib.StringUpper(text)
    a = Add(x, x) neg, pos = ai.onnx.contrib.NegPos(a) b = Neg(neg) y = Add(b, pos) }"""


@pytest.fixture
def config(tmp_path):
    if not find_spec("onnxruntime_extensions"):
        missing("onnxruntime-extensions is not installed")
    (model := parse(TEXT)).opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(model, path := tmp_path / "model.onnx")
    return {"model": str(path), "ops": "onnxruntime-extensions"}


def check(pipeline):
    x = floats(2, 4)
    loud = np.array(["A", "BC"], object)
    assert_same(pipeline.infer({"text": ["a", "bc"], "x": x}), [loud, 2 * abs(x)])


def test_its_operators_are_measured_cut_verified_and_bundled(start, config, tmp_path, serve_worker):
    file = write_config(tmp_path, config | {"stages": [{}, {}]})
    check(start(file))
    verified = stageline("verify", file)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    bundled = {"model": str(build(file, tmp_path / "p.stageline")), "stages": [{}, {}]}
    with pytest.raises(ConfigError, match="--allow-python"):
        start(serve_worker().hosting(bundled, 1))
    check(start(serve_worker("--allow-python").hosting(bundled, 1)))


@pytest.mark.opencl
@pytest.mark.usefixtures("unoptimized")
def test_a_gpu_stage_leaves_them_to_the_cpu(start, config):
    check(pipeline := start(config | {"devices": "opencl"}))
    assert pipeline.describe()["stages"][0]["cpu_nodes"] == 2


def test_another_pipeline_does_not_get_them(start, config, tmp_path):
    start(config)
    with pytest.raises(ConfigError, match="define it in a file under `ops`"):
        start({"model": config["model"]})
    (tmp_path / "other.so").write_text("nothing")
    with pytest.raises(ConfigError, match=r"other.so is neither a \.py file nor a library"):
        start(config | {"ops": tmp_path / "other.so"})


def test_plan_keeps_the_name_and_quoted_params_as_they_were_typed(command, config, tmp_path):
    (tmp_path / "f.py").write_text("def f(y, table): return {'z': y}")
    (file := tmp_path / "p.yaml").write_text(
        "model: model.onnx\nops: onnxruntime-extensions\nsample: {text: [a]}\n"
        'stages: [{}, {python: "f.py:f", params: {table: {"1e3": "cat", 2: "3"}}}]'
    )
    done = command("plan", file, "--devices", "cpu", "--goal", "latency")
    assert done.returncode == 0, done.stderr
    planned = configure(tmp_path / "p.planned.yaml")
    assert planned.given["ops"] == "onnxruntime-extensions"
    assert planned.line[-1].params == {"table": {"1e3": "cat", 2: "3"}}
