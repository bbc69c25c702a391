"""Execution providers. QNN's Hexagon back end is the real one, which runs on x86-64 too."""

import os
import signal
from importlib.util import find_spec

import numpy as np
import pytest

from stageline.pipeline import ConfigError, InputError, StagelineError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.plan import Provider
from stageline.pipeline.core.providers import options_of
from tests.conftest import missing
from tests.support.models import assert_same, floats, reference
from tests.support.observe import pids
from tests.support.serving import build, stageline, write_config

QNN = "QNNExecutionProvider"
HEXAGON = {"name": QNN, "options": {"backend_type": "htp"}}
BODY = "a = MatMul(x, w) b = Relu(a) c = MatMul(b, w)"


@pytest.fixture
def qnn():
    if not find_spec("onnxruntime_qnn"):
        missing("onnxruntime-qnn is not installed")


@pytest.fixture
def plain(model):
    return str(model(f"g (float[N,32] x) => (y) {{ {BODY} y = Tanh(c) }}", w=floats(32, 32) / 8))


def check(pipeline, path, *rows):
    for count in rows:
        feeds = {"x": floats(count, 32, seed=count)}
        assert_same(pipeline.infer(feeds), reference(path, feeds), 1e-4)


@pytest.mark.usefixtures("qnn")
def test_hexagon_takes_every_node_at_any_shape_and_comes_back_after_a_kill(start, plain):
    pipeline = start({"model": plain, "stages": [{"provider": HEXAGON, "strict": True}, {}]})
    first, second = pipeline.describe()["stages"]
    assert (first["device_name"], first["cpu_nodes"]) == (QNN, 0)
    assert first["nodes"] and first["nodes"] + second["nodes"] == 4, "the cut has been measured"
    check(pipeline, plain, 1, 3, 1)
    os.kill(pids(pipeline)[0], signal.SIGKILL)
    check(pipeline, plain, 2)


@pytest.mark.usefixtures("qnn")
def test_nodes_that_fall_to_the_cpu_are_counted_or_refused(start, model, caplog):
    body = f"{BODY} h = Hardmax(c) i = Hardmax(a) y = Add(h, i)"
    path = model(f"g (float[N,32] x) => (y) {{ {body} }}", w=floats(32, 32))
    pipeline = start({"model": path, "stages": [{"provider": QNN}]})
    assert pipeline.describe()["stages"][0]["cpu_nodes"] == 2
    assert f"({QNN}) runs 2 node(s) on the CPU" in caplog.text
    check(pipeline, path, 2)
    with pytest.raises(ConfigError, match=rf"Hardmax.*{QNN} does not take it \(2 nodes\)"):
        start({"model": path, "stages": [{"provider": QNN, "strict": True}]})


@pytest.mark.usefixtures("qnn")
def test_it_is_verified_bundled_and_run_on_a_host(start, plain, tmp_path, serve_worker):
    config = {"model": plain, "stages": [{"provider": HEXAGON, "until": "c"}, {}]}
    verified = stageline("verify", file := write_config(tmp_path, config))
    assert verified.returncode == 0, verified.stdout + verified.stderr
    bundled = {"model": str(build(file, tmp_path / "p.stageline")), "stages": [{}]}
    with pytest.raises(ConfigError, match="--allow-python"):
        start(serve_worker().hosting(bundled, 0))
    pipeline = start(serve_worker("--allow-python").hosting(bundled, 0))
    assert pipeline.describe()["stages"][0]["device_name"] == QNN
    check(pipeline, plain, 2)


@pytest.mark.usefixtures("qnn")
def test_plan_measures_it_and_keeps_it(command, plain, tmp_path):
    file = write_config(tmp_path, {"model": plain, "stages": [{"provider": HEXAGON}, {}]})
    done = command("plan", file, "--goal", "latency", "-o", planned := tmp_path / "planned.yaml")
    assert done.returncode == 0, done.stderr
    assert configure(planned).line[0].provider.name == QNN


def test_a_built_in_provider_has_its_cpu_nodes_guarded(start, model):
    path = model("g (float[A,B] x, float[C,D] z) => (y) { y = Concat<axis=0>(x, z) }")
    stages = [{"provider": "CPUExecutionProvider", "strict": True}]
    pipeline = start({"model": path, "stages": stages})
    assert pipeline.infer({"x": floats(1, 2), "z": floats(3, 2)})[0].shape == (4, 2)
    with pytest.raises(InputError, match="Concat"):
        pipeline.infer({"x": floats(1, 2), "z": np.ones((3, 0), "f")})


@pytest.mark.parametrize(
    ("stage", "problem"),
    [
        ({"provider": "TensorrtExecutionProvider"}, "install TensorRT, and onnxruntime-gpu"),
        ({"provider": "CudaExecutionProvider"}, "did you mean .*'CUDAExecutionProvider'"),
        ({"provider": "AzureExecutionProvider"}, "is absent"),
        ({"provider": {"name": QNN, "option": {}}}, "did you mean 'options'"),
        ({"provider": QNN, "device": "cuda"}, "finds its own device"),
    ],
)
def test_a_provider_that_cannot_be_had_is_refused(start, plain, stage, problem):
    with pytest.raises(StagelineError, match=problem):
        start({"model": plain, "stages": [stage]})


def test_cuda_keeps_to_float32_unless_it_is_allowed_less():
    cuda = Provider("CUDAExecutionProvider")
    assert [options_of(cuda, each)["use_tf32"] for each in ("fp32", "tf32")] == ["0", "1"]


@pytest.mark.usefixtures("qnn")
def test_what_hexagon_would_get_wrong_or_die_of_does_not_reach_it(start, model, plain):
    def started(path, provider=QNN):
        return start({"model": path, "stages": [{"provider": provider, "strict": True}]})

    check(started(plain), plain, 0)
    with pytest.raises(ConfigError, match="does not start"):
        started(plain, {"name": QNN, "options": {"backend_path": "absent.so"}})
    for operator in "Mul", "Div":
        with pytest.raises(ConfigError, match=f"integers of the {operator} node 'y'"):
            started(model(f"g (int64[N] x) => (y) {{ y = {operator}(x, x) }}"))
    pipeline = started(model("g (int64[N] x) => (y) { y = Cast<to=1>(x) }"))
    assert pipeline.infer({"x": [-7]})[0] == -7
    with pytest.raises(InputError, match="past 32 bits"):
        pipeline.infer({"x": [2**32 + 1]})
