"""Run by test_cluster.py, in a network namespace that has only loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stageline.common.errors import Unavailable
from stageline.pipeline import StageError
from stageline.pipeline.core.plan import Cluster
from stageline.pipeline.remote.cluster import _start_probe
from stageline.pipeline.worker.slot import Slot
from tests.support.cluster import local_cluster, ray
from tests.support.decoders import (
    STATE,
    cut,
    plain_loop,
    state_loop,
    write_decoder,
    write_recurrent,
)
from tests.support.models import floats, lookup_config
from tests.support.observe import alive, eventually, metric, paused, pids
from tests.support.serving import stageline, write_config


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(cpus=4) as started:
        yield started


@pytest.fixture
def config(cluster, tmp_path):
    return lookup_config(tmp_path, cluster={"ray": cluster.address})


def restarts(pipeline):
    return metric(pipeline.metrics(), "worker_restarts_total")


def parent(pid):
    """The actor that has started this worker."""
    return int(Path(f"/proc/{pid}/stat").read_text().split()[3])


def check_under_load(pipeline, faults):
    for n, result in enumerate(pipeline.stream({"i": [n]} for n in range(300))):
        assert result[0] == 10 * (n + 1)
        faults.get(n, int)()


def test_stages_and_replicas_are_actors_and_tensors_pass_between_them(start, config, monkeypatch):
    config["stages"][1]["replicas"] = 2
    pipeline, written, write = start(config), set(), Slot.write
    actors = pids(pipeline)
    parents = map(parent, actors)
    names = {Path(f"/proc/{p}/cmdline").read_text().split(".")[0].rstrip("\0") for p in parents}
    assert len(set(actors)) == 3 and names == {"ray::StagelineActor"}
    monkeypatch.setattr(Slot, "write", lambda *a, **keep: written.update(a[1]) or write(*a, **keep))
    check_under_load(pipeline, {})
    assert written == {0, 2}  # the input and the result, and not what lies between
    with pytest.raises(StageError, match=r"'look'.*Gather"):
        pipeline.infer({"i": [5000]})
    assert metric(pipeline.metrics(), "stage_runs_total", stage="add", mode="replay") == 301

    pipeline.load_params({"table": np.arange(1000, dtype=np.float32)})
    assert pipeline.infer({"i": [4]})[0] == pipeline.inspect({"i": [4]}, "next")["next"] == 5
    actors += pids(pipeline)
    pipeline.stop()
    eventually(lambda: not any(map(alive, actors)))


def test_no_request_is_lost_with_an_actor_or_with_the_tensors_that_it_held(start, config, caplog):
    pipeline = start(config)
    kills = {100 * (i + 1): lambda i=i: os.kill(pids(pipeline)[i], signal.SIGKILL) for i in (0, 1)}
    check_under_load(pipeline, kills)
    assert restarts(pipeline) == 2 and "Unhandled" not in caplog.text

    first, second = map(parent, pids(pipeline))
    before = metric(pipeline.metrics(), "stage_runs_total", stage="add")
    pipeline.set_input("i", [1])
    with paused(second):
        ids = [pipeline.run() for _ in range(4)]
        eventually(
            lambda: metric(pipeline.metrics(), "stage_runs_total", stage="add") == before + 4
        )
        os.kill(first, signal.SIGKILL)
        eventually(lambda: restarts(pipeline) == 3)  # which is noticed although it was idle
    assert [(r.id, r[0][0]) for r in (pipeline.get_output() for _ in ids)] == [(i, 20) for i in ids]
    assert metric(pipeline.metrics(), "stage_runs_total", stage="add") > before + 4


def test_a_server_joins_the_cluster_with_a_python_stage_and_drains_on_a_signal(
    serve, config, tmp_path
):
    (tmp_path / "f.py").write_text("def halve(y): return {'z': y / 2}")
    config["stages"].append({"python": f"{tmp_path}/f.py:halve"})
    config["sample"] = {"i": [1]}
    server = serve(config)
    client = server.client()
    client.set_input("i", [1])
    client.run()
    server.process.terminate()
    eventually(lambda: "delivering" in server.log.read_text())
    assert client.get_output()[0] == 10
    assert server.process.wait(30) == 0 and not server.process.stdout.read()


def test_a_cluster_that_is_not_there_is_named(tmp_path):
    config = lookup_config(tmp_path, cluster={"ray": "127.0.0.1:1"})
    done = stageline("verify", write_config(tmp_path, config))
    assert done.returncode == 2 and "cannot join a Ray cluster at 127.0.0.1:1" in done.stderr
    assert stageline("serve", write_config(tmp_path, config)).returncode == 1  # it may come up


def test_another_version_of_ray_is_a_wrong_configuration(config, tmp_path):
    older = "import ray; ray.__version__ = '2.0.0'; from stageline.cli.main import main; main()"
    command = [sys.executable, "-c", older, "serve", write_config(tmp_path, config)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "Ray: 2.0.0" in done.stderr and "use the cluster's Ray and Python" in done.stderr


def test_a_probe_sees_the_gpus_that_its_node_may_use(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
        cluster.grow(0, {"some_gpus": 1})
    probe = _start_probe(Cluster(cluster.address, (("some_gpus", 1),)))
    assert ray.get(probe.__ray_call__.remote(lambda _: os.getenv("CUDA_VISIBLE_DEVICES"))) == "3,5"


def test_a_stage_goes_where_its_resource_is_and_moves_when_that_node_dies(start, cluster, config):
    """This comes last: a program that joins later may try to do so through the dead node."""
    config["stages"][1]["resources"] = {"board": 1}
    with pytest.raises(Unavailable, match=r"'look'.*no node has CPU: 1, board: 1"):
        start(config)
    node = cluster.grow(1, {"board": 1})
    pipeline = start(config)
    cluster.grow(1, {"board": 1})
    _, second = pids(pipeline)
    check_under_load(pipeline, {100: lambda: cluster.kill(node)})
    assert second not in pids(pipeline) and len(pids(pipeline)) == 2


def test_actors_keep_state_and_a_cache_and_get_them_back_after_a_kill(start, cluster, tmp_path):
    on_ray = {"stages": [{"until": cut(1)}, {}], "cluster": {"ray": cluster.address}}
    path = write_decoder(tmp_path)
    pipeline = start({"model": path, "generate": {}} | on_ray)
    answer = pipeline.generate("on Ray", max_tokens=90)
    tokens = [next(answer)]
    os.kill(pids(pipeline)[0], signal.SIGKILL)
    assert [token.id for token in [*tokens, *answer]] == plain_loop(path, "on Ray", 90)
    assert restarts(pipeline) == 1
    pipeline.stop()

    path, xs = write_recurrent(tmp_path / "state.onnx"), floats(4, 1, 8)
    pipeline = start({"model": path, "state": STATE} | on_ray)
    with pipeline.sequence() as sequence:
        results = [sequence.infer({"x": x})[0] for x in xs[:2]]
        os.kill(pids(pipeline)[1], signal.SIGKILL)
        results += [sequence.infer({"x": x})[0] for x in xs[2:]]
    np.testing.assert_allclose(results, state_loop(path, xs), atol=1e-5)
