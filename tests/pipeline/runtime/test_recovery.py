"""Workers that die, hang or cannot come back."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from stageline.pipeline import PipelineStopped, StageError
from stageline.pipeline.runtime import restarts as policy
from stageline.pipeline.worker import handle
from tests.support.models import CRASH, HANG, lookup_config, ran, tricky_config
from tests.support.observe import alive, children, descriptors, eventually, metric, paused, pids
from tests.support.serving import serving, stageline, write_config


def restarts(pipeline, **labels):
    return metric(pipeline.metrics(), "worker_restarts_total", **labels)


def answers(pipeline, values):
    results = pipeline.stream(({"x": [x]} for x in values), return_errors=True)
    return [each if isinstance(each, StageError) else each[0][0] for each in results]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(policy, "BACK_OFF", (0, 0.3, 0.6))


def test_a_killed_workers_requests_run_again_in_order_and_the_others_stay(connect, tmp_path):
    pipeline = connect(tricky_config(tmp_path))
    before, tricky, after = pids(pipeline)
    with paused(tricky):
        for x in range(10, 15):
            pipeline.set_input("x", [x])
            pipeline.run()
        os.kill(tricky, signal.SIGKILL)
    assert [pipeline.get_output()[0][0] for _ in range(5)] == [20, 22, 24, 26, 28]
    assert ran(tmp_path)[-5:] == [10, 11, 12, 13, 14]

    (tmp_path / "crash-once").touch()
    assert answers(pipeline, [20, 21, 22]) == [40, 42, 44]
    assert ran(tmp_path)[-4:] == [20, 20, 21, 22]
    assert pids(pipeline)[::2] == [before, after]
    assert restarts(pipeline) == restarts(pipeline, stage="tricky") == 2


def test_a_request_that_kills_twice_fails_alone_and_says_how_to_reproduce_it(connect, tmp_path):
    pipeline = connect(tricky_config(tmp_path))
    first, failure, last = answers(pipeline, [5, CRASH, 6])
    assert (first, last, failure.id, failure.stage) == (10, 12, 2, "tricky")
    assert re.search(r"SIGKILL.*stageline run.*x int64\[1\].*crash_dir", str(failure))
    assert ran(tmp_path).count(CRASH) == 2
    assert not list(tmp_path.rglob("*.npz"))


def test_its_inputs_are_saved_on_request_and_do_reproduce_it(start, tmp_path):
    config = tricky_config(tmp_path)
    (failure,) = answers(start(config | {"crash_dir": tmp_path / "crashes"}), [CRASH])
    (file,) = (tmp_path / "crashes").rglob("*.npz")
    assert f"stageline run CONFIG {file} -o out" in str(failure)
    assert file.parent.stat().st_mode & 0o077 == 0
    done = stageline("run", write_config(tmp_path, config), file, "-o", tmp_path / "out")
    assert done.returncode == 1 and "SIGKILL, for the second time" in done.stderr


def test_in_a_batch_it_fails_alone_too(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, batching={"max_size": 4, "max_wait": 60}))
    first, failure, *rest = answers(pipeline, [5, CRASH, 6, 7])
    assert isinstance(failure, StageError) and [first, *rest] == [10, 12, 14]
    assert ran(tmp_path).count(CRASH) == 2


def test_a_hung_worker_is_replaced(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, stage={"timeout": "500ms"}))
    time.sleep(1)  # an idle one is not hung
    assert not restarts(pipeline)
    with paused(pids(pipeline)[1]):
        assert answers(pipeline, [1, 2]) == [2, 4]
    failure, last = answers(pipeline, [HANG, 3])
    assert "hung past the `timeout` of 0.5 s" in str(failure) and last == 6
    assert restarts(pipeline) == 3


def test_the_timeout_is_for_each_run_and_spares_the_warm_up(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, pace=1.2, stage={"timeout": 1}))
    (tmp_path / "pace").write_text("0.3")
    assert answers(pipeline, range(6)) == [0, 2, 4, 6, 8, 10]
    assert not restarts(pipeline)


def test_replicas_that_die_together_fail_no_request(start, tmp_path):
    pipeline = start(tricky_config(tmp_path, stage={"replicas": 3}))
    replicas = pids(pipeline)[1:4]
    pipeline.set_input("x", [4])
    with paused(replicas[0]), paused(replicas[1]), paused(replicas[2]):
        pipeline.run()
        eventually(lambda: metric(pipeline.metrics(), "stage_runs_total") == 1)
        for count, pid in enumerate(replicas, 1):
            os.kill(pid, signal.SIGKILL)
            eventually(lambda count=count: restarts(pipeline) == count)
    assert pipeline.get_output()[0] == 8


@pytest.mark.parametrize("fault", ["unloadable", "doomed"])
def test_a_stage_that_cannot_come_back_fails_what_needs_it(start, tmp_path, impatient, fault):
    pipeline = start(tricky_config(tmp_path))
    _, tricky, after = workers = pids(pipeline)
    pipeline.set_input("x", [1])
    with paused(after):
        pipeline.run()
        eventually(lambda: metric(pipeline.metrics(), "stage_runs_total") == 2)
        (tmp_path / fault).touch()
        began = time.monotonic()
        with paused(tricky):
            doomed = [pipeline.run() for _ in range(3)]
            os.kill(tricky, signal.SIGKILL)
        eventually(lambda: metric(pipeline.metrics(), "requests_total", status="error") == 3)
    assert time.monotonic() - began > sum(policy.BACK_OFF)
    assert pipeline.get_output()[0] == 2
    for id in doomed:
        with pytest.raises(StageError) as failure:
            pipeline.get_output()
        assert (failure.value.id, failure.value.stage) == (id, "tricky")
    with pytest.raises(PipelineStopped, match=r"'tricky'.*cannot be restarted.*(gone|SIGKILL)"):
        pipeline.run()
    eventually(lambda: not any(map(alive, workers)))


def test_a_replica_that_cannot_come_back_leaves_the_others_serving(start, tmp_path, impatient):
    pipeline = start(tricky_config(tmp_path, stage={"replicas": 2}))
    (tmp_path / "unloadable").touch()
    os.kill(pids(pipeline)[1], signal.SIGKILL)
    eventually(lambda: restarts(pipeline) > len(policy.BACK_OFF))
    assert answers(pipeline, [1, 2, 3]) == [2, 4, 6]
    (tmp_path / "unloadable").unlink()
    eventually(lambda: len(pids(pipeline)) == 4)


def test_a_server_is_not_ready_while_a_stage_is_out_and_exits_if_it_stays_so(serve, tmp_path):
    server = serve(tricky_config(tmp_path, load_timeout=10))
    client = server.client()
    with ThreadPoolExecutor() as threads:
        for recovers in True, False:
            (tmp_path / "unloadable").touch()
            os.kill(pids(client)[1], signal.SIGKILL)
            eventually(lambda: not serving(server.address))
            assert serving(server.address, "liveness")
            assert (server.probe("/live"), server.probe("/ready")) == (200, 503)
            waiting = threads.submit(client.infer, {"x": [4]})
            eventually(lambda: metric(server.metrics(), "requests_in_flight") == 1)
            assert metric(server.metrics(), "workers_ready", stage="tricky") == 0
            if recovers:
                (tmp_path / "unloadable").unlink()
                assert waiting.result()[0] == 8
                eventually(lambda: serving(server.address) and server.probe("/ready") == 200)
    assert isinstance(waiting.exception(), StageError)
    assert server.process.wait(30) == 1
    assert "error: stage 'tricky' (cpu): it cannot be restarted" in server.log.read_text()


@pytest.mark.fresh
def test_a_worker_that_dies_while_it_loads_is_tried_again(start, tmp_path):
    pipeline = start(lookup_config(tmp_path))
    known = children(os.getpid())
    os.kill(pids(pipeline)[0], signal.SIGKILL)
    eventually(lambda: children(os.getpid()) - known)
    os.kill(*children(os.getpid()) - known, signal.SIGKILL)
    assert pipeline.infer({"i": [1]})[0] == 20 and restarts(pipeline) == 2


def test_a_draining_pipeline_still_restarts_workers(start, tmp_path):
    pipeline = start(tricky_config(tmp_path))
    (tmp_path / "crash-once").touch()
    pipeline.set_input("x", [1])
    pipeline.run()
    pipeline.stop()
    assert pipeline.get_output()[0] == 2


def test_a_worker_that_cannot_be_killed_fails_the_pipeline(start, tmp_path, monkeypatch):
    pipeline = start(tricky_config(tmp_path, stage={"timeout": 0.2}))
    monkeypatch.setattr(handle, "KILL_TIMEOUT", 0.2)
    monkeypatch.setattr(subprocess.Popen, "kill", lambda _: None)
    with pytest.raises(PipelineStopped, match="cannot be killed"):
        pipeline.infer({"x": [HANG]})


def test_what_a_worker_started_goes_with_it(start, tmp_path):
    (tmp_path / "f.py").write_text(
        "import subprocess\nsubprocess.Popen(['sleep', '20'])\ndef f(x): return {'y': x}"
    )
    pipeline = start({"stages": [{"python": f"{tmp_path}/f.py:f"}], "sample": {"x": [1]}})
    (worker,) = pids(pipeline)
    (helper,) = children(worker)
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not alive(helper), timeout=10)


@pytest.mark.fresh
def test_many_restarts_in_the_middle_of_writing_leave_no_trace(start, model):
    path = model("g (float[N] x) => (y) { a = Neg(x) y = Neg(a) }")
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    series = len(pipeline.metrics().splitlines())
    before, tasks = descriptors(os.getpid()), len(list(Path("/proc/self/task").iterdir()))
    ones = np.ones(2_000_000, np.float32)
    for n, result in enumerate(pipeline.stream({"x": n * ones} for n in range(200))):
        assert (result[0] == n).all()
        if n % 25 == 12:
            os.kill(pids(pipeline)[n % 2], signal.SIGKILL)
    eventually(lambda: restarts(pipeline) == 8 and len(pids(pipeline)) == 2)
    assert len(pipeline.metrics().splitlines()) == series
    eventually(lambda: descriptors(os.getpid()) <= before)
    eventually(lambda: len(list(Path("/proc/self/task").iterdir())) <= tasks)


def test_workers_that_keep_dying_young_are_restarted_ever_more_slowly():
    replica = policy.RestartPolicy(patience=600)

    def life(has_run):
        replica.loaded()
        replica.died(now=10, age=1, has_run=has_run)
        return replica.delay

    assert [life(has_run) for has_run in (True, *[False] * 4, True)] == [0, 0.25, 0.5, 1, 1, 0]


@pytest.mark.parametrize(("may_pass", "seconds"), [(False, 15.75), (True, 607.75)])
def test_what_may_pass_is_tried_until_the_load_timeout(may_pass, seconds):
    replica, now = policy.RestartPolicy(patience=600), 1
    replica.died(now, age=100, has_run=True)
    while not replica.is_hopeless(now):
        replica.failed_to_load(now := now + replica.delay, may_pass)
    assert now - 1 == seconds
