"""Weights from elsewhere: at the start, and in a running pipeline."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

from stageline.pipeline import ConfigError, InputError, PipelineFull, PipelineStopped
from tests.support.models import write
from tests.support.observe import alive, children, eventually, paused, pids
from tests.support.serving import stageline, write_config

X = {"x": np.ones((1, 100), np.float32)}


def weights(k):
    """With these, every element of the result is 100 k * (k + k) + k."""
    return {"w": np.full((100, 100), k, np.float32), "s": np.full(100, k, np.float32)}


@pytest.fixture
def config(model):
    """Both stages read `s`, and the second has to fold it."""
    text = """g (float[N,100] x) => (y) <int64[2] shape = {-1, 100}> {
        p = MatMul(x, w) a = Mul(p, s) twice = Add(s, s) q = Div(a, s)
        r = Mul(q, twice) t = Add(r, s) y = Reshape(t, shape) }"""
    return {"model": str(model(text, **weights(1))), "stages": [{"until": "a"}, {}]}


def value(result):
    (only,) = np.unique(result[0])
    return only


@pytest.mark.parametrize(
    ("device", "keys"),
    [
        ("cpu", {}),
        ("cpu", {"batching": {"max_size": 4}}),
        pytest.param("opencl", {}, marks=pytest.mark.opencl),
    ],
)
def test_each_request_sees_the_old_weights_or_the_new_in_every_stage(start, config, device, keys):
    config["stages"][1]["device"] = device
    pipeline, seen = start(config | keys), []

    def send():
        for result in pipeline.stream(itertools.repeat(X)):
            seen.append(value(result))
            if seen[-1] == 1803:
                return

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        for k in 2, 3:
            eventually(lambda before=len(seen): len(seen) > before + 20)  # noqa: B008
            pipeline.load_params(weights(k))
            assert value(pipeline.infer(X)) == 200 * k * k + k
        sending.result()
    assert [each for each, _ in itertools.groupby(seen)] == [201, 802, 1803]


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.fresh
def test_callers_go_on_while_they_load_if_both_fit_in_memory(start, config, fits):
    config["stages"][0]["memory"] = "1GiB" if fits else "100KiB"
    pipeline, known = start(config), children(os.getpid())
    old = pids(pipeline)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(pipeline.load_params, weights(2))
        eventually(lambda: children(os.getpid()) - known)
        with paused(min(children(os.getpid()) - known)):
            assert [alive(pid) for pid in old] == [fits, fits]
            with nullcontext() if fits else pytest.raises(PipelineFull):
                assert value(pipeline.infer(X, timeout=30 * fits)) == 201
        loading.result()
    assert value(pipeline.infer(X)) == 802 and not any(map(alive, old))


def test_a_python_stage_that_cannot_be_loaded_twice_gets_a_pause(start, config, tmp_path):
    (tmp_path / "only.py").write_text(
        "import fcntl\nlock = open(__file__)\nfcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "def same(y): return {'z': y}"
    )
    config["stages"].append({"python": f"{tmp_path}/only.py:same"})
    pipeline = start(config | {"sample": X})
    pipeline.load_params(weights(2))
    assert value(pipeline.infer(X)) == 802


def test_some_can_be_replaced_and_they_survive_a_restart_and_a_park(start, config, tmp_path):
    pipeline = start(config | {"shutdown": {"idle_timeout": 1, "on_idle": "park"}})
    save_file({"w": weights(5)["w"]}, tmp_path / "w.safetensors")
    pipeline.load_params(tmp_path / "w.safetensors")
    (tmp_path / "w.safetensors").unlink()
    assert value(pipeline.infer(X)) == 1001
    os.kill(pids(pipeline)[0], signal.SIGKILL)
    assert value(pipeline.infer(X)) == 1001
    eventually(lambda: not pids(pipeline))
    assert value(pipeline.infer(X)) == 1001
    eventually(lambda: not pids(pipeline))
    pipeline.load_params({"s": weights(2)["s"]})
    assert value(pipeline.infer(X)) == 2002
    assert pipeline.inspect(X, ["p"])["p"][0, 0] == 500
    assert len(list(pipeline._engine.files.folder.rglob("*.onnx"))) == 2
    pipeline.stop()
    with pytest.raises(PipelineStopped):
        pipeline.load_params(weights(1))


def test_wrong_ones_change_nothing(start, config, tmp_path):
    pipeline = start(config)
    workers = pids(pipeline)
    (tmp_path / "text").write_text("not tensors")
    for source, message in [
        (weights(2) | {"ww": [1]}, "no stage has a weight 'ww'; did you mean 'w'"),
        (weights(2) | {"s": np.ones(99, "f")}, r"'s' must be float32\[100\], but is float32\[99\]"),
        (weights(2) | {"s": np.ones(100)}, "but is float64"),
        (tmp_path / "absent", "cannot read .*absent"),
        (tmp_path / "text", "as a safetensors file"),
    ]:
        with pytest.raises(InputError, match=message):
            pipeline.load_params(source)
    assert pids(pipeline) == workers
    with pytest.raises(ConfigError, match=r"stage1.*[Rr]eshape"):
        pipeline.load_params(weights(2) | {"shape": np.array([7, 7])})
    assert value(pipeline.infer(X)) == 201
    pipeline.load_params(weights(2))
    assert value(pipeline.infer(X)) == 802


def test_a_configuration_can_name_them_and_verify_knows(start, config, tmp_path):
    save_file(weights(2), tmp_path / "two.safetensors")
    path = write_config(tmp_path, config | {"weights": "two.safetensors"})
    assert value(start(path).infer(X)) == 802
    assert stageline("verify", path).returncode == 0
    with pytest.raises(ConfigError, match=r"`weights`: cannot read .*absent"):
        start(config | {"weights": "absent.safetensors"})


def test_separate_models_that_share_a_name_are_told_apart_by_stage(start, tmp_path):
    text = "g (float[1] x) => (float[1] y) { y = Mul(x, w) }"
    path = write(tmp_path / "m.onnx", text, w=np.ones(1, "f"))
    pipeline = start({"stages": [{"name": name, "model": path} for name in "ab"]})
    with pytest.raises(InputError, match=r"several models have a weight 'w'; write 'a\.w'"):
        pipeline.load_params({"w": np.ones(1, "f")})
    pipeline.load_params({"b.w": np.full(1, 3, "f")})
    assert pipeline.infer({"x": [1.0]})[0] == 3
