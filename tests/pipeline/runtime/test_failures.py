"""What a caller and the log learn of a request that fails."""

import numpy as np
import pytest

from stageline.pipeline import ConfigError, InputError, StageError
from stageline.pipeline.runtime import failures
from tests.support.observe import eventually, metric, settled

STEP = """
import multiprocessing, os, subprocess, sys, time
from stageline.pipeline import InputError

def helper(x):
    raise ValueError(f"cannot take {x}")

def step(x):
    match x[0]:
        case 1:
            raise InputError("the picture is no JPEG")
        case 2:
            helper(x)
        case 3 | 4 | 5 if (child := os.fork()):
            x = x + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        case 3:
            sys.exit(70)
        case 4:
            raise KeyError
        case 5:
            x = x - 1000
        case 6:
            child = subprocess.Popen(["sleep", "1000"])
            child.terminate(), child.wait()
            with multiprocessing.Pool(1) as pool:
                pool.apply_async(time.sleep, (1000,)), time.sleep(0.2)
            for _ in range(20):  # also before a child has run its first line
                if not (child := os.fork()):
                    time.sleep(1000)
                os.kill(child, 15), os.waitpid(child, 0)
    return {"y": x}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "steps.py").write_text(STEP)
    return {"stages": [{"python": f"{tmp_path}/steps.py:step"}], "sample": {"x": [0.0]}}


def test_a_python_stages_input_error_reaches_the_caller_as_one(connect, config):
    pipeline = connect(config)
    with pytest.raises(InputError, match=r"stage0.*: the picture is no JPEG"):
        pipeline.infer({"x": [1.0]})
    for x in 1.0, 9.0:
        pipeline.set_input("x", [x])
        pipeline.run()
    with pytest.raises(InputError, match="no JPEG"):
        pipeline.get_output()
    assert pipeline.get_output()[0] == 9
    refused, result = pipeline.stream([{"x": [1.0]}, {"x": [8.0]}], return_errors=True)
    assert type(refused) is InputError and result[0] == 8
    assert metric(pipeline.metrics(), "requests_total", status="rejected") == 3


def test_a_stages_children_end_as_anywhere_else_and_never_serve(start, config):
    results = start(config).stream({"x": [float(x)]} for x in [3, 10, 4, 11, 5, 12, 6])
    assert [result[0][0] for result in results] == [73, 10, 5, 11, 5, 12, 6]


def test_failures_are_logged_with_a_traceback_but_not_all_and_without_values(
    start, config, caplog, monkeypatch
):
    pipeline = start(config)
    secret = {"x": np.array([2, 31337.5])}
    answers = list(pipeline.stream([secret] * 25, return_errors=True))
    assert all(
        type(each) is StageError and "31337" in f"{each}".replace(".", "") for each in answers
    )
    eventually(lambda: caplog.text.count("a request failed") == 10)
    assert "in helper" in caplog.text and "ValueError: cannot take [...]" in caplog.text
    assert "1337" not in caplog.text

    eventually(lambda: settled(pipeline))
    monkeypatch.setattr(pipeline._engine._failures, "_until", 0)
    list(pipeline.stream([secret], return_errors=True))
    eventually(lambda: "after 15 that were not logged" in caplog.text)


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("shape [2, 3] against [1,5,7]", "shape [2, 3] against [1,5,7]"),
        ("bad [[101 7592 2088 102 4 5 6 7 8 9]] ids", "bad [...] ids"),
        ("no label for ['my secret']", "no label for [...]"),
    ],
)
def test_values_are_left_out_of_the_log_and_shapes_stay(message, logged):
    assert failures._VALUES.sub("[...]", message) == logged


@pytest.mark.opencl
def test_every_replica_runs_the_sample_at_the_start(start, model, tmp_path):
    (tmp_path / "ops.py").write_text(
        "from stageline.pipeline import elementwise\n"
        "@elementwise('com.example.Half', 'x * undeclared')\ndef half(x): return x / 2\n"
    )
    path = model("g (float[N] x) => (float[N] y) { y = com.example.Half(x) }")
    config = {"model": path, "ops": [tmp_path / "ops.py"]}
    with pytest.raises(ConfigError, match="undeclared"):
        start(config | {"stages": [{"replicas": ["cpu", "opencl"]}]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_a_model_that_fails_on_a_guessed_sample_still_starts(start, model, device):
    path = model("g (float[N] x) => (y) <int64[2] s = {7, -1}> { r = Reshape(x, s) y = Neg(r) }")
    pipeline = start({"model": path, "devices": [device]})
    assert pipeline.infer({"x": np.ones(14, "f")})[0].tolist() == [[-1, -1]] * 7
