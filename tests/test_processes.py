"""What a pipeline needs of its machine, and what it leaves there."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from stageline.pipeline import Pipeline
from tests.support.models import floats, lookup_config, write
from tests.support.observe import (
    alive,
    children,
    descriptors,
    eventually,
    isolated,
    metric,
    paused,
    pids,
    resident_bytes,
)

pytestmark = pytest.mark.fresh


def test_it_needs_no_dev_shm_and_tries_to_reach_no_host(model):
    path = model("g (float[N] x) => (y) { a = Neg(x) y = Abs(a) }")
    script = f"""
import numpy, socket
from stageline.pipeline import Pipeline

def attempts():
    names, counts = (line.split() for line in open("/proc/net/snmp").readlines()[:2])
    return dict(zip(names, counts))["OutNoRoutes"]

with Pipeline.from_config({{"model": {str(path)!r}, "devices": ["cpu", "cpu"]}}) as pipeline:
    print(len(list(pipeline.stream([{{"x": numpy.ones(5_000_000, "f")}}] * 12))))
print(attempts())
socket.socket().connect_ex(("127.0.0.1", 1))  # even loopback is down, so this one is counted
print(attempts())
"""
    small = 'mount -t tmpfs -o size=64k none /dev/shm && exec "$0" -'
    command = [*isolated(), "--mount", "sh", "-c", small, sys.executable]
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["12", "0", "1"], "")


def test_a_server_that_is_killed_while_it_starts_leaves_no_process_or_port(serve, tmp_path):
    (tmp_path / "f.py").write_text("import time\ntime.sleep(100)")
    address = {"listen": f"unix:{tmp_path}/socket"}
    config = {"stages": [{"python": f"{tmp_path}/f.py:f"}], "sample": {"x": [1]}}
    server = serve(config | {"server": address}, wait=False)
    eventually(lambda: children(server.process.pid))
    started = children(server.process.pid)
    server.process.kill()
    eventually(lambda: not any(map(alive, started)), timeout=10)
    assert serve(lookup_config(tmp_path, server=address)).client().infer({"i": [1]})[0] == 20


def test_pipelines_of_one_model_come_and_go_side_by_side(start, tmp_path):
    config = lookup_config(tmp_path)
    lasting = start(config)
    before = descriptors(os.getpid()), threading.active_count(), children(os.getpid())

    def use(i):
        with Pipeline.from_config(config) as pipeline:
            assert pipeline.infer({"i": [i]})[0] == lasting.infer({"i": [i]})[0] == 10 * (i + 1)
            assert metric(pipeline.metrics(), "requests_total") == 1

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(use, range(6)))
    assert metric(lasting.metrics(), "requests_total") == 6
    assert descriptors(os.getpid()) <= before[0] and children(os.getpid()) == before[2]
    eventually(lambda: threading.active_count() <= before[1])


def test_the_memory_of_an_unusually_large_request_is_given_back(start, model):
    path = model(
        "g (float[N,64] x) => (y) { a = MatMul(x, w) y = ReduceMax(a) }", w=floats(64, 4096)
    )
    pipeline = start({"model": path})
    (worker,) = pids(pipeline)
    before = resident_bytes(worker)
    for _ in range(2):
        pipeline.infer({"x": floats(16_000, 64)})
    assert resident_bytes(worker) - before > 200 << 20
    for _ in range(100):
        pipeline.infer({"x": floats(1, 64)})
    assert resident_bytes(worker) - before < 30 << 20


def test_cpu_stages_have_no_more_busy_threads_than_there_are_cores(start, model):
    path = model(
        "g (float[256,256] x) => (y) { a = MatMul(x, w) y = MatMul(a, w) }", w=floats(256, 256)
    )
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    assert len(list(pipeline.stream([{"x": floats(256, 256)}] * 300))) == 300
    threads = [each for pid in pids(pipeline) for each in Path(f"/proc/{pid}/task").iterdir()]
    ticks = [int((each / "stat").read_text().rpartition(") ")[2].split()[11]) for each in threads]
    assert 2 <= sum(each > 2 for each in ticks) <= max(2, len(os.sched_getaffinity(0)))


def test_slow_stages_failures_and_cancellations_add_up_in_the_metrics(start, tmp_path):
    (tmp_path / "f.py").write_text(
        "import time\n"
        "def quick(x): time.sleep(0.01); return {'a': x}\n"
        "def slow(a): time.sleep(0.05); return {'y': [1 // int(a[0])]}"
    )
    stages = [{"name": name, "python": f"{tmp_path}/f.py:{name}"} for name in ("quick", "slow")]
    pipeline = start({"stages": stages, "sample": {"x": [1]}})
    began = time.monotonic()
    list(pipeline.stream([{"x": [n % 10]} for n in range(30)], return_errors=True))
    for _ in range(2):
        with paused(pids(pipeline)[0]), pytest.raises(TimeoutError):
            pipeline.infer({"x": [1]}, timeout=0.005)
    text, took = pipeline.metrics(), time.monotonic() - began
    statuses = ("ok", "error", "cancelled", "rejected")
    assert [metric(text, "requests_total", status=each) for each in statuses] == [27, 3, 2, 0]
    assert metric(text, "requests_in_flight") == 0
    for stage, least in ("quick", 0.3), ("slow", 1.5):
        assert least <= metric(text, "stage_seconds_sum", stage=stage, phase="compute") < took
    assert metric(text, "stage_seconds_sum", stage="slow", phase="wait") > 1.5


@pytest.mark.opencl
def test_names_stay_out_of_kernels_and_paths(start, tmp_path):
    hostile = '../../zzz"; } #include </zzz>\n*/'
    path = write(tmp_path / "m.onnx", "g (float[N] x) => (float[N] y) { a = Neg(x) y = Abs(a) }")
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = hostile + node.op_type
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = hostile
    model.graph.input[0].name = model.graph.node[0].input[0] = hostile + "x"
    onnx.save(model, path)
    stages = [{"name": "/zzz/", "device": "opencl", "until": hostile}, {"device": "opencl"}]
    pipeline = start({"name": hostile, "model": path, "stages": stages})
    assert pipeline.infer({hostile + "x": [-2.0]})[0] == 2
    assert metric(pipeline.metrics(), "stage_runs_total", stage="/zzz/") == 1
    cache = tmp_path / "cache/stageline"
    cut_models = set((cache / "stages").rglob("*"))  # these hold the model's names, as they must
    compiled = [each for each in cache.rglob("*") if each.is_file() and each not in cut_models]
    assert compiled and not any(b"</zzz>" in each.read_bytes() for each in compiled)
    assert not list(tmp_path.rglob("*zzz*"))
    assert not any("zzz" in stage.part.path for stage in pipeline._engine.plan.stages)


def test_a_default_timeout_for_sockets_does_not_reach_the_workers(start, tmp_path):
    socket.setdefaulttimeout(5)
    try:
        pipeline = start(lookup_config(tmp_path))
    finally:
        socket.setdefaulttimeout(None)
    assert [pipeline.infer({"i": [i]})[0] for i in range(3)] == [10, 20, 30]
    assert metric(pipeline.metrics(), "worker_restarts_total") == 0
