"""Run by test_adreno.py, in a process whose OpenCL loader has the layer."""

import ctypes
import os
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.stages import adreno, opencl
from stageline.pipeline.stages.gpu import tuner
from stageline.pipeline.stages.opencl import backend, recordable_queue
from stageline.pipeline.stages.opencl.backend import list_devices
from tests.pipeline.kernels.cases import run_together
from tests.pipeline.kernels.catalogue import FUSED
from tests.support.backends import Loaded
from tests.support.models import assert_same, floats, reference

SEVEN = " ".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(7))


def replays():
    return ctypes.c_int.in_dll(ctypes.CDLL(os.environ["OPENCL_LAYERS"]), "replays").value


@pytest.fixture
def recordings(model):
    """Runs seven launches, and says how many recordings a replay of them takes."""
    assert adreno.probe()[0].name == "QUALCOMM Adreno(TM)"
    path = model(f"g (float[N,N] x0) => (x7) {{ {SEVEN} }}")

    def count(size=4):
        with closing(Loaded("adreno", path)) as stage:
            for seed in 1, 2, 1, 3:
                before, feeds = replays(), {"x0": floats(size, size, seed=seed)}
                assert_same(stage(feeds), reference(path, feeds))
        return replays() - before

    return count


def test_a_long_list_is_split_by_the_devices_limit(recordings, caplog):
    assert (recordings(), caplog.text) == (3, "")


def test_functions_that_are_only_exported_are_found(recordings, monkeypatch):
    monkeypatch.setenv("ADRENO_HIDE", "1")
    assert recordings() == 3
    monkeypatch.setattr(recordable_queue, "_LIBRARIES", ())
    assert (recordings(), adreno.probe()[0].replay) == (0, "bound")


def test_the_fused_kernels_fit_an_adrenos_limits(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ADRENO_BATCH", "1")  # one by one, so many would take PoCL a minute
    monkeypatch.setattr(backend, "is_adreno", lambda device: False)
    assert run_together("opencl", [each for _, each in FUSED], tmp_path) == ({}, {})
    assert caplog.text == ""


def test_a_tile_with_too_many_threads_is_not_used(recordings, monkeypatch):
    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    monkeypatch.setattr(tuner, "_fastest", lambda trials: max(trials))
    assert recordings(40) == 3  # with 8x16, of those that could enter
    monkeypatch.setattr(tuner, "_fastest", lambda trials: "64x64" if "64x64" in trials else "8x16")
    assert recordings(70) == 3
    monkeypatch.setenv("ADRENO_THREADS", "64")
    assert recordings(70) == 3  # although 64x64 is the winner on record


@pytest.mark.parametrize(
    ("name", "wrong", "status"),
    [
        ("query", lambda *_: 4, -5),  # too many launches in one recording
        ("_RECORDABLE", 0, -59),  # on an ordinary queue
        ("_NO_EVENTS", (0, None, ctypes.byref(ctypes.c_void_p())), -59),
        ("_NO_UPDATES", (1, None) * 4, -59),
    ],
)
def test_a_broken_rule_would_be_seen(name, wrong, status, recordings, monkeypatch, caplog):
    monkeypatch.setattr(recordable_queue, name, wrong)
    assert recordings() == 0
    assert f"QCOM failed with status {status}" in caplog.text.replace("Kernel", "QCOM")


def test_a_recordable_queue_takes_only_kernels():
    context = cl.Context(list_devices()[:1])
    queue, memory = cl.CommandQueue(context, properties=1 << 30), cl.Buffer(context, 1, 4)
    with pytest.raises(cl.LogicError, match="INVALID_OPERATION"):
        cl.enqueue_copy(queue, memory, np.zeros(1, np.int32))
    with pytest.raises(cl.LogicError, match="INVALID_VALUE"):
        cl.CommandQueue(context, properties=1 << 30 | cl.command_queue_properties.PROFILING_ENABLE)


def test_a_recording_that_lost_a_launch_is_not_used(recordings, monkeypatch, caplog):
    monkeypatch.setenv("ADRENO_LOSE", "1")
    assert recordings() == 0
    assert caplog.text.count("a replay did not give what the launches gave") == 1


@pytest.mark.parametrize("kind", ["adreno", "opencl"])
def test_the_compiler_gets_one_kernel_at_a_time(kind, model):
    path = model("g (float[4,4] x) => (y) { a = MatMul(x, x)  y = Softmax(a) }")
    with closing(Loaded(kind, path)) as stage:
        assert_same(stage({"x": floats(4, 4)}), reference(path, {"x": floats(4, 4)}))


def test_a_tile_that_the_compiler_refuses_drops_out(recordings, monkeypatch, caplog):
    monkeypatch.setattr(tuner, "MIN_OPERATIONS", 0)
    monkeypatch.setenv("ADRENO_REJECT", "ROWS = 64")
    assert recordings(40) == 3
    assert "'64x64' is left out of tuning" in caplog.text and "too large" in caplog.text


def test_a_kernel_that_has_no_other_way_is_named_with_the_compilers_log(recordings, monkeypatch):
    monkeypatch.setenv("ADRENO_REJECT", "KERNEL")
    with pytest.raises(ConfigError, match=r"(?s)node 'x1' does not build on QUALCOMM.*too large"):
        recordings()


@pytest.mark.parametrize("capture", [True, False])
@pytest.mark.parametrize("how", ["event", "finish", "read", "write"])
@pytest.mark.parametrize("size", [5, 6, 5000], ids=["same shape", "new shape", "more memory"])
def test_a_lost_context_ends_the_worker(size, how, capture, model, monkeypatch, caplog):
    monkeypatch.setattr(os, "_exit", sys.exit)
    path = model("g (float[N] x) => (y) { y = Neg(x) }")
    with closing(Loaded("adreno", path, capture=capture)) as stage:
        stage({"x": floats(5)})
        monkeypatch.setenv("ADRENO_DEATH", how)
        with pytest.raises(SystemExit):
            stage({"x": floats(size, seed=1)})
    assert "QUALCOMM Adreno(TM) has failed" in caplog.text


def test_a_board_has_one_adreno_and_it_is_the_one_that_records(monkeypatch):
    def platform(name, kind):
        device = SimpleNamespace(name=name, type=kind, vendor="Qualcomm", version="OpenCL 3.0 ")
        vars(device).update(extensions="", global_mem_size=1, driver_version="1")
        return SimpleNamespace(get_devices=lambda: [device])

    def listed(*platforms):
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        return [[info.name for info in kind.probe()] for kind in (adreno, opencl)]

    qualcomm, name = list_devices()[0], "QUALCOMM Adreno(TM)"
    vendor = SimpleNamespace(get_devices=lambda: [qualcomm])
    mesa, pocl = platform("FD650", cl.device_type.GPU), platform("Kryo", cl.device_type.CPU)
    assert listed(pocl, mesa, vendor) == [[name], [name, "Kryo"]]
    assert listed(pocl, mesa) == [["FD650"], ["FD650", "Kryo"]]
