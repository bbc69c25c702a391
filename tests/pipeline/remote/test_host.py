"""Stages in a real `stageline worker`."""

import json
import os
import signal
import socket
from contextlib import closing

import numpy as np
import onnx
import pytest
import trustme
import yaml

from stageline.pipeline import ConfigError, PipelineStopped, StageError
from stageline.pipeline.bundle.artifact import pack
from stageline.pipeline.core.plan import Device, Host, Part, Placement
from stageline.pipeline.core.topology import Node, Topology
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.remote.host import Control
from stageline.pipeline.remote.load import JoinRequest, LoadRequest
from stageline.pipeline.runtime import restarts
from stageline.proto import worker_pb2 as pb
from tests.support.models import CRASH, HANG, assert_same, floats, lookup_config, tricky_config
from tests.support.observe import alive, children, eventually, metric, paused, pids
from tests.support.serving import COMMAND, Relay, WorkerServer, stageline, write_config


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """One for all the tests that neither harm it nor look at its files and processes."""
    folder = tmp_path_factory.mktemp("worker")
    command = ["env", f"XDG_CACHE_HOME={folder}", *COMMAND]
    with closing(WorkerServer(folder, command=command)) as started:
        yield started


def held(tmp_path):
    return list((tmp_path / "cache/stageline/uploads/held").iterdir())


def test_a_remote_stage_is_like_a_local_one(start, serve_worker, tmp_path):
    worker = serve_worker()
    config = worker.hosting(lookup_config(tmp_path), 1)
    config["stages"][1]["replicas"] = 2
    pipeline = start(config)
    assert set(pids(pipeline)[1:]) == children(worker.process.pid)
    items = [{"i": [n, 5000 * (n == 7)]} for n in range(300)]
    answers = list(pipeline.stream(items, return_errors=True))
    assert f"'look' (cpu at {worker.address}): " in str(answers.pop(7))
    assert [each[0][0] for each in answers] == [10 * (n + 1) for n in range(300) if n != 7]
    text = pipeline.metrics()
    assert metric(text, "stage_runs_total", stage="look", mode="replay") > 250
    assert metric(text, "stage_seconds_count", stage="look", device="cpu", phase="copy") == 300

    pipeline.load_params({"table": np.arange(1000, dtype=np.float32)})
    assert pipeline.infer({"i": [4]})[0] == pipeline.inspect({"i": [4]}, "y")["y"] == 5
    pipeline.stop()
    eventually(lambda: not children(worker.process.pid) and not held(tmp_path))
    for command, *rest in ("verify",), ("profile", "--seconds", 0.05):
        done = stageline(command, write_config(tmp_path, config), *rest)
        assert done.returncode == 0 and "look" in done.stdout, done.stderr


def test_odd_tensors_cross_the_link(start, worker, model):
    path = model(
        "g (float16 h, bool[N,4] none, string[M] text) => (a, b, c)"
        "{ a = Neg(h) b = Not(none) c = Identity(text) }"
    )
    pipeline = start(worker.hosting({"model": str(path), "stages": [{}]}, 0))
    result = pipeline.infer({"h": 1.5, "none": np.ones((0, 4), bool), "text": ["", "día"]})
    assert_same(result, [np.float16(-1.5), np.ones((0, 4), bool), np.array(["", "día"], object)])


def test_several_requests_are_on_their_way_and_files_are_sent_once(start, worker, model):
    path = model("g (float[N,512] x) => (y) { y = MatMul(x, w) }", w=floats(512, 512))
    with closing(Relay(worker.address)) as relay:
        config = worker.hosting({"model": str(path), "stages": [{}]}, 0, relay.address)
        start(config | {"stages": [config["stages"][0] | {"replicas": 2}]}).stop()
        first, pipeline = relay.sent, start(config)
        assert 1 << 20 < first < 2 << 20 and relay.sent - first < 50_000
        pipeline.set_input("x", floats(10, 512))
        with paused(*pids(pipeline)):
            before = relay.sent
            ids = [pipeline.run() for _ in range(3)]
            eventually(lambda: relay.sent - before > 3 * 20_480)
        assert [pipeline.get_output().id for _ in ids] == ids
        pipeline.stop()


def test_no_request_is_lost_with_the_stage_the_connection_or_the_worker(
    start, serve_worker, tmp_path
):
    worker = serve_worker()
    with closing(Relay(worker.address)) as relay:
        config = worker.hosting(lookup_config(tmp_path), 1, relay.address)
        config["stages"][1]["replicas"] = 2  # which go down together
        pipeline = start(config)
        local = pids(pipeline)[0]
        for n, result in enumerate(pipeline.stream({"i": [n]} for n in range(900))):
            assert result[0] == 10 * (n + 1)
            if n == 200:
                os.kill(pids(pipeline)[1], signal.SIGKILL)
            elif n == 400:
                relay.lose_reply.set()
            elif n == 600:
                stages = children(worker.process.pid)
                worker.process.kill()
                eventually(lambda stages=stages: not any(map(alive, stages)))
                serve_worker("--listen", worker.address)
        eventually(lambda: len(pids(pipeline)) == 3)
        assert pids(pipeline)[0] == local and len(held(tmp_path)) == 2
        assert metric(pipeline.metrics(), "worker_restarts_total", stage="look") >= 3
        pipeline.stop()


def test_a_worker_that_stays_away_fails_the_pipeline_at_the_load_timeout(
    start, serve_worker, tmp_path, monkeypatch
):
    monkeypatch.setattr(restarts, "BACK_OFF", (0, 0.02))
    worker = serve_worker()
    pipeline = start(worker.hosting(lookup_config(tmp_path, load_timeout=99), 1))
    policy = pipeline._engine._rollout.current.supervisor.stages[1][0].policy
    assert policy._patience == 99
    policy._patience = 3
    worker.process.terminate()
    assert worker.process.wait(30) == 0
    with pytest.raises((StageError, PipelineStopped), match=f"{worker.address} cannot be reached"):
        pipeline.infer({"i": [1]})
    assert metric(pipeline.metrics(), "worker_restarts_total") > 10


def test_python_runs_only_where_it_is_allowed_and_may_crash_or_hang(start, serve_worker, tmp_path):
    config = tricky_config(tmp_path, stage={"timeout": 1})
    script = (tmp_path / "tricky.py").read_text()
    (tmp_path / "tricky.py").write_text(
        script.replace("Path(__file__).parent", f"Path('{tmp_path}')")
    )
    with pytest.raises(ConfigError, match=r"'tricky' .* at 127.*--allow-python"):
        start(serve_worker().hosting(config, 1))
    worker = serve_worker("--allow-python")
    pipeline = start(worker.hosting(config, 1))
    items = [{"x": [x]} for x in (1, CRASH, 2, HANG, 3)]
    answers = list(pipeline.stream(items, return_errors=True))
    assert [each[0][0] for each in answers[::2]] == [2, 4, 6]
    assert "SIGKILL, for the second time" in str(answers[1]) and "hung" in str(answers[3])
    eventually(lambda: len(children(worker.process.pid)) == 1)


def test_trying_out_a_remote_stage_that_hangs_ends_at_the_load_timeout(
    start, serve_worker, tmp_path
):
    (tmp_path / "nap.py").write_text(
        "import time\ndef f(x): return {'y': x + (time.sleep(x) or 0)}"
    )
    config = {"stages": [{"python": f"{tmp_path}/nap.py:f"}], "sample": {"x": 0}, "load_timeout": 8}
    pipeline = start(serve_worker("--allow-python").hosting(config, 0))
    with pytest.raises(StageError, match="did not finish in 8 s"):
        pipeline.inspect({"x": 1000}, ["y"])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_frees_what_a_vanished_pipeline_left(serve_worker, serve, tmp_path, how):
    worker = serve_worker(limit=("worker", "SILENCE", 1))
    server = serve(worker.hosting(lookup_config(tmp_path), 1))
    assert children(worker.process.pid) and held(tmp_path)
    os.kill(server.process.pid, how)
    eventually(lambda: not children(worker.process.pid) and not held(tmp_path))
    server.process.kill()


def test_a_wrong_token_or_address_is_named_with_the_stage(start, serve_worker, tmp_path):
    worker = serve_worker("--cache-size", "100")
    config = worker.hosting(lookup_config(tmp_path), 1)
    with pytest.raises(ConfigError, match=r"'look'.*do not fit.*--cache-size"):
        start(config)
    (tmp_path / "other").write_text("guess")
    with pytest.raises(ConfigError, match=f"'look'.*{worker.address} refuses the token"):
        start(config | {"workers": {"token_file": tmp_path / "other"}})
    config["stages"][1]["device"] = "opencl:9"
    with pytest.raises(ConfigError, match=f"'look'.*opencl:9 is absent at {worker.address}"):
        start(config)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it takes connections, and says nothing
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"'look'.*{address} cannot be reached"):
            start(worker.hosting(lookup_config(tmp_path), 1, address))
    assert stageline("worker").returncode == 2  # there is no worker without a token


def test_tls(start, serve_worker, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    worker = serve_worker("--cert", tmp_path / "own", "--key", tmp_path / "own")
    config = worker.hosting(lookup_config(tmp_path), 1)
    with pytest.raises(ConfigError, match=r"`workers\.ca`"):
        start(config)
    config["workers"]["ca"] = tmp_path / "ca.pem"
    assert start(config).infer({"i": [1]})[0] == 20


def test_an_upload_can_name_no_file_outside_its_folder(worker, model, tmp_path):
    path = model("g (float[1] x) => (y) { y = Add(x, w) }", w=floats(1))
    proto = onnx.load(path)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], str(tmp_path / "token"))
    proto.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(proto.SerializeToString())
    artifact = pack(Part(str(path), ["x"], ["y"]))
    load = LoadRequest.of(artifact, Placement(Device("cpu"), [])).model_dump_json()
    chunks = [pb.ToStage(chunk={"file": n, "data": d}) for n, d in artifact.chunks(artifact.files)]
    (tmp_path / "secret").write_text("secret")
    share = JoinRequest(topology=Topology(1, (1,), (Node((0,), (1,), 1, 1),)), machine=1, slots=0)
    with closing(Control(Host(worker.address, tmp_path / "secret"))) as control:
        key = control.join(share)
        for text, problem in (
            (load, "outside its folder"),
            (load.replace("0/model", "../model"), "leaves its folder"),
            (load.replace('"cpu"', '"python"'), "kind"),
        ):
            first = pb.ToStage(load={"key": key, "stage": text.encode()})
            replies = control._call(control._stub.Host, iter([first, *chunks]))
            assert problem in list(replies)[-1].broken


def test_no_tensor_anywhere_in_a_model_can_name_such_a_file(model):
    proto = onnx.load(path := model("g (float[1] x) => (y) { y = Neg(x) }"))
    tensor = onnx.TensorProto(name="t", data_type=1, dims=[1], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="../token")
    default = onnx.helper.make_attribute("default", [tensor])
    proto.functions.add(name="f", domain="local", attribute_proto=[default])
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ConfigError, match="outside its folder"):
        read_model(path)


def test_cuts_count_the_links_measured_speed(start, worker, model):
    """The even cut would send a megabyte. Over a slow link, a lopsided one is better."""
    text = """g (float[256,256] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w)
        d = ReduceMax<axes=[0]>(c) y = MatMul(d, v) }"""
    path = model(text, w=floats(256, 256), v=floats(256, 256))
    config = {"model": str(path), "stages": [{}, {}]}
    assert start(config).describe()["stages"][0]["nodes"] < 4
    with closing(Relay(worker.address, bytes_per_second=10e6)) as relay:
        pipeline = start(worker.hosting(config, 1, relay.address))
        assert pipeline.describe()["stages"][0]["nodes"] == 4
        pipeline.stop()


def test_plan_takes_a_workers_devices(command, serve_worker, model, tmp_path, start):
    text = "g (float[8,512] x) => (y) { a = MatMul(x, w) y = MatMul(a, v) }"
    path, worker = model(text, w=floats(512, 512), v=floats(512, 512)), serve_worker()
    flags = "--token-file", tmp_path / "token", "--memory", "1.5MiB", "-o", tmp_path / "p.yaml"
    done = command("plan", path, "--devices", f"cpu,cpu@{worker.address}", *flags, "--json")
    assert done.returncode == 0, done.stderr
    report, ends = json.loads(done.stdout), [None, worker.address]
    assert f"cpu@{worker.address}" in report["layouts"][0]["layout"]
    assert [[link["from"], link["to"]] for link in report["links"]] == [ends, ends[::-1]]
    assert yaml.safe_load((tmp_path / "p.yaml").read_text())["workers"] == {"token_file": "token"}
    assert len(set(pids(start(tmp_path / "p.yaml"))) & children(worker.process.pid)) == 1
