"""Descriptors, files and memory that are gone for a while, or are not needed any more."""

import gc
import os
import resource
import shutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import numpy as np
import pytest

from stageline.pipeline import PipelineStopped
from stageline.pipeline.runtime import restarts, router
from stageline.pipeline.runtime.dispatcher import RuntimeThread
from tests.support.models import floats, lookup_config
from tests.support.observe import eventually, metric, paused, pids


@contextmanager
def no_descriptors():
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        with suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in held:
            os.close(fd)


@pytest.mark.fresh
def test_a_lack_of_descriptors_costs_a_delay_however_many_attempts(start, tmp_path, monkeypatch):
    monkeypatch.setattr(restarts, "BACK_OFF", (0, 0.01))
    pipeline = start(lookup_config(tmp_path, shutdown={"idle_timeout": 0.3, "on_idle": "park"}))
    eventually(lambda: not pids(pipeline) and not pipeline._engine._rollout.retired)
    pipeline.set_input("i", [1] * 10_000)
    with no_descriptors():
        pipeline.run()
        eventually(lambda: metric(pipeline.metrics(), "worker_restarts_total") > 20)
    assert set(pipeline.get_output()[0]) == {20}


def test_stage_files_come_back_after_a_cleaner_has_removed_them(start, model):
    w = floats(200, 200)
    path = model("g (float[N,200] x) => (y) { a = MatMul(x, w) y = Neg(a) }", w=w)
    pipeline, x = start({"model": path, "stages": [{"until": "a"}, {}]}), np.eye(200, dtype="f")
    for stage in 0, 1:
        shutil.rmtree(pipeline._engine.files.folder)
        os.kill(pids(pipeline)[stage], signal.SIGKILL)
        np.testing.assert_array_equal(pipeline.infer({"x": x})[0], -w)
    shutil.rmtree(pipeline._engine.files.folder)
    pipeline.load_params({"w": 2 * w})
    np.testing.assert_array_equal(pipeline.infer({"x": x})[0], -2 * w)


def test_slots_give_back_the_memory_of_a_burst(start, model, monkeypatch):
    monkeypatch.setattr(router, "_TRIM_SECONDS", 0.1)
    pipeline = start({"model": model("g (float[N] x) => (y) { y = Neg(x) }")})
    slots, large = pipeline._engine._rollout.current.router.slots, {"x": np.ones(2 << 20, "f")}

    def megabytes():
        return sum(os.fstat(slot.fd).st_blocks for slot in slots) >> 11

    with ThreadPoolExecutor(4) as threads, paused(pids(pipeline)[0]):
        burst = [threads.submit(pipeline.infer, large) for _ in range(4)]
        eventually(lambda: megabytes() >= 32)
    assert all((each.result()[0] == -1).all() for each in burst)
    eventually(lambda: pipeline.infer({"x": [1.0]}) and not megabytes())
    assert (pipeline.infer(large)[0] == -1).all()


def test_a_parked_pipeline_that_can_start_no_thread_says_so(start, tmp_path, monkeypatch):
    pipeline = start(lookup_config(tmp_path, shutdown={"idle_timeout": 0.3, "on_idle": "park"}))
    eventually(lambda: not pids(pipeline) and not pipeline._engine._rollout.retired)
    monkeypatch.setattr(RuntimeThread, "start", Mock(side_effect=RuntimeError("no new thread")))
    with pytest.raises(PipelineStopped, match="no new thread"):
        pipeline.infer({"i": [1]})


def test_a_refused_requests_inputs_are_freed_without_the_collector(start, tmp_path):
    pipeline, inputs = start(lookup_config(tmp_path)), np.ones(3, np.int64)
    kept = weakref.ref(inputs)
    pipeline.stop()
    gc.disable()
    try:
        with suppress(PipelineStopped):
            pipeline.infer({"i": inputs})
        del inputs
        assert kept() is None
    finally:
        gc.enable()
