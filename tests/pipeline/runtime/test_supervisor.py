"""The lives of the workers."""

import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stageline.pipeline import ConfigError, Pipeline, PipelineStopped
from tests.support.models import floats, lookup_config
from tests.support.observe import alive, children, cpu_seconds, eventually, paused, pids

pytestmark = pytest.mark.fresh


def test_an_idle_pipeline_uses_no_cpu(start, model):
    path = model(
        "g (float[64,256] x) => (y) { a = MatMul(x, w) y = MatMul(a, w) }", w=floats(256, 256)
    )
    pipeline = start({"model": path, "stages": [{"until": "a", "threads": 2}, {}]})
    pipeline.infer({"x": floats(64, 256)})
    everyone = [os.getpid(), *pids(pipeline)]
    before = sum(map(cpu_seconds, everyone))
    time.sleep(2)
    assert sum(map(cpu_seconds, everyone)) - before < 0.05


def test_every_thread_of_a_worker_stays_on_its_cores(start, tmp_path):
    core = max(os.sched_getaffinity(0))
    config = lookup_config(tmp_path)
    config["stages"][0] |= {"cores": core, "threads": 3}
    threads = list(Path(f"/proc/{pids(start(config))[0]}/task").iterdir())
    assert len(threads) >= 3
    assert all(os.sched_getaffinity(int(thread.name)) == {core} for thread in threads)


def test_an_idle_pipeline_can_exit_but_not_under_a_slow_request(start, tmp_path):
    pipeline = start(lookup_config(tmp_path, shutdown={"idle_timeout": "700ms"}))
    workers = pids(pipeline)
    pipeline.set_input("i", [1])
    with paused(workers[0]):
        pipeline.run()
        time.sleep(1.5)
        pipeline.run()
    eventually(lambda: not any(map(alive, workers)))
    assert [pipeline.get_output()[0] for _ in range(2)] == [20, 20]
    with pytest.raises(PipelineStopped, match="without a request"):
        pipeline.run()


def test_a_parked_pipeline_frees_its_workers_and_wakes_for_a_request(connect, tmp_path):
    pipeline = connect(lookup_config(tmp_path, shutdown={"idle_timeout": 1, "on_idle": "park"}))
    pipeline.set_input("i", [1])
    for _ in range(2):
        pipeline.run()
        workers = eventually(lambda: pids(pipeline))
        eventually(lambda: pipeline.metrics() and not pids(pipeline))  # neither keeps it awake
        eventually(lambda workers=workers: not any(map(alive, workers)))
    assert [pipeline.get_output()[0] for _ in range(2)] == [20, 20]
    assert not pids(pipeline)
    assert pipeline.infer({"i": [2]})[0] == 30


def test_workers_outlive_the_thread_that_started_the_pipeline(start, tmp_path):
    with ThreadPoolExecutor() as thread:
        pipeline = thread.submit(start, lookup_config(tmp_path)).result()
    assert [pipeline.infer({"i": [i]})[0] for i in range(200)][-1] == 2000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, None),
        ({"load_timeout": "1ms"}, "did not load in 0.001 s; raise `load_timeout`"),
        ({"sample": {"i": [5000]}}, "warm-up run.*stage 'look'"),
        ({"stages": [{"until": "nxt"}, {}]}, "did you mean 'next'"),
        ({"stages": [{"device": "cuda:63"}]}, "cuda:63 is absent: .*(install|choose from)"),
        ({"stages": [{"cores": 9999}]}, "core 9999 is not available"),
    ],
)
def test_nothing_is_left_after_a_stop_or_a_failed_start(tmp_path, monkeypatch, keys, message):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    config = lookup_config(tmp_path, **keys)
    before = children(os.getpid()), set(Path("/proc/self/fd").iterdir())
    if message:
        with pytest.raises(ConfigError, match=message):
            Pipeline.from_config(config)
    else:
        with Pipeline.from_config(config) as pipeline:
            pipeline.infer({"i": [1] * 100_000})
    assert children(os.getpid()) == before[0]
    assert set(Path("/proc/self/fd").iterdir()) <= before[1]
    assert not list(scratch.iterdir())


def script(tmp_path, ending):
    """A program with no main guard, which prints its workers and leaves its pipeline open."""
    text = f"""
import os, sys, time
from stageline.pipeline import Pipeline, PipelineStopped
pipeline = Pipeline.from_config({lookup_config(tmp_path)!r})
workers = [stage["pids"][0] for stage in pipeline.describe()["stages"]]
print(*workers, flush=True)
pipeline.set_input("i", [1])
{ending}
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    return subprocess.Popen([sys.executable, "-c", text], stdout=subprocess.PIPE, env=environment)


def test_a_pipeline_left_open_does_not_hold_up_the_exit(tmp_path):
    hung = "os.kill(workers[0], 19); pipeline.run(); sys.exit(7)"
    with script(tmp_path, hung) as program:
        workers = list(map(int, program.stdout.readline().split()))
        assert program.wait(15) == 7  # the drain timeout is 30 s
        assert not program.stdout.read()
    assert workers and not any(map(alive, workers))
    assert not list(tmp_path.glob("stageline-*"))


def test_workers_die_with_a_killed_parent_even_when_busy(tmp_path):
    with script(tmp_path, "time.sleep(100)") as program:
        workers = list(map(int, program.stdout.readline().split()))
        with paused(workers[0]):
            program.kill()
            eventually(lambda: not any(map(alive, workers)))


def test_a_forked_child_can_neither_use_nor_end_the_pipeline(tmp_path):
    forking = """
if os.fork() == 0:
    try:
        pipeline.run()
    except PipelineStopped:
        sys.exit(3)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) + int(pipeline.infer({"i": [1]})[0][0]))
"""
    with script(tmp_path, forking) as program:
        assert program.wait(60) == 23


def test_a_pipeline_that_nothing_refers_to_stops_but_a_stream_refers_to_it(tmp_path):
    pipeline = Pipeline.from_config(lookup_config(tmp_path))
    workers, results = pids(pipeline), pipeline.stream({"i": [i]} for i in range(300))
    del pipeline
    gc.collect()
    assert len(list(results)) == 300
    for thread in threading.enumerate():
        if thread.name == "stageline-stream":
            thread.join(30)
    gc.collect()
    eventually(lambda: not any(map(alive, workers)))
