import json

import numpy as np
import pytest

from tests.support import serving
from tests.support.models import lookup_config
from tests.support.serving import write_config


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path, lookup_config(tmp_path))


@pytest.fixture(params=["config", "server"])
def target(request, config, serve, tmp_path):
    if request.param == "config":
        return config
    return f"grpc://{serve(lookup_config(tmp_path)).address}"


def test_run_writes_one_file_for_each_input(stageline, target, tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    np.savez(tmp_path / "b.v2.npz", i=[3])
    done = stageline(
        "run", target, tmp_path / "a.npy", tmp_path / "b.v2.npz", "-o", tmp_path / "out"
    )
    assert done.returncode == 0 and "Wrote 2 of 2" in done.stdout
    written = {path.name: np.load(path)["y"].tolist() for path in (tmp_path / "out").iterdir()}
    assert written == {"a.npz": [20, 30], "b.v2.npz": [40]}


@pytest.mark.parametrize(
    ("bad", "status", "message"),
    [([5000], 1, "stage 'look'"), ([0.5], 2, "but is float64"), ([None], 2, "not a whole .npy")],
)
def test_run_goes_on_after_a_file_that_fails(stageline, config, tmp_path, bad, status, message):
    files = [tmp_path / "bad.npy", tmp_path / "good.npy"]
    np.save(files[0], bad)
    np.save(files[1], [1])
    done = stageline("run", config, *files, "-o", tmp_path / "out", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == status and message in done.stderr and "bad.npy" in done.stderr
    assert [failure["input"] for failure in report["failed"]] == [str(files[0])]
    assert np.load(*report["written"])["y"] == 20


def test_a_mistake_gets_one_line_and_status_2(stageline, config, tmp_path):
    npy, npz, out = tmp_path / "a.npy", tmp_path / "a.npz", tmp_path / "out"
    np.save(npy, [1])
    np.savez(npz, i=[1])
    for arguments, message in [
        (["run", config, npz, "-o", tmp_path], "would overwrite"),
        (["run", config, npy, npz, "-o", out], "would both give"),
        (["run", config, tmp_path / "absent.npy", "-o", out], "is not a file"),
        (["serve", tmp_path / "absent.yaml"], "cannot read"),
        (["serve", config, "--listen", "nonsense"], "--listen: 'nonsense' is not HOST:PORT"),
    ]:
        # `serve` sets up logging for its whole process.
        done = (serving.stageline if arguments[0] == "serve" else stageline)(*arguments)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr


def test_a_server_that_is_not_there_gets_one_line_and_status_1(tmp_path):
    done = serving.stageline("bench", f"grpc://unix:{tmp_path}/nobody")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "cannot reach" in done.stderr


def test_bench_reports_rates_latencies_and_shares(stageline, target):
    report = json.loads(stageline("bench", target, "--seconds", 0.2, "--json").stdout)
    assert report["throughput"] > 0 and 0 < report["latency"]["p50"] <= report["latency"]["p99"]
    assert [stage["name"] for stage in report["stages"]] == ["add", "look"]
    assert sum(stage["share"] for stage in report["stages"]) == pytest.approx(1)
    assert "The bottleneck is" in stageline("bench", target, "--seconds", 0.1).stdout


@pytest.mark.opencl
def test_devices_lists_each_kind_as_present_or_with_a_reason(stageline):
    report = json.loads(stageline("devices", "--json").stdout)
    present = {each["device"].partition(":")[0] for each in report["devices"]}
    missing = {each["device"] for each in report["missing"] if "install" in each["reason"]}
    assert present >= {"cpu", "opencl"} and present ^ missing == {"cpu", "cuda", "opencl", "adreno"}
    assert "opencl:0" in stageline("devices").stdout
