"""Run by test_adreno.py, in a process whose OpenCL loader has the layer."""

import ctypes
import os
from contextlib import closing

import numpy as np
import pyopencl as cl
import pytest

from stageline.pipeline.stages import adreno
from stageline.pipeline.stages.gpu import tuner
from stageline.pipeline.stages.opencl import recordable_queue
from stageline.pipeline.stages.opencl.backend import list_devices
from tests.backends import Loaded
from tests.models import assert_same, floats, reference
from tests.pipeline.kernels.cases import run_together
from tests.pipeline.kernels.catalogue import FUSED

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


def test_the_fused_kernels_fit_an_adrenos_limits(tmp_path, caplog):
    assert run_together("adreno", [each for _, each in FUSED], tmp_path) == ({}, {})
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
