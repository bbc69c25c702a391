"""Several pipelines in one server."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as triton
import yaml

from stageline.client import AsyncClient, ConfigError, InputError, PipelineStopped
from stageline.pipeline.config.configure import configure
from stageline.pipeline.planner import devices
from stageline.pipeline.planner.placing import Allotment
from stageline.pipeline.planner.planner import make_plan
from stageline.server.repository import Repository
from tests.support.models import floats, lookup_config, write
from tests.support.observe import alive, counted, eventually, metric, paused, pids
from tests.support.serving import Server, serving, stageline

ONE = {"i": [1]}


def negating(folder, name="día/2", **keys):
    model = write(folder / "neg.onnx", "g (int64[N] i) => (int64[N] y) { y = Neg(i) }")
    return {"name": name, "model": str(model), **keys}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    configs = [lookup_config(folder), {"model": "absent.onnx"}, negating(folder)]
    with closing(Server(folder, configs)) as started:
        yield started.ready()


def test_each_call_goes_to_the_pipeline_that_it_names(server):
    lookup, other = server.client(pipeline="lookup"), server.client(pipeline="día/2")
    before = {c: (counted(c, "ok"), metric(c.metrics(), "requests_total")) for c in (lookup, other)}
    for client in lookup, other:
        client.set_input("i", [1])
        client.run()
    for client, right in (lookup, 20), (other, -1):
        assert client.get_output()[0] == client.infer(ONE)[0] == right
        assert next(client.stream([ONE]))[0] == right
        name, (ok, total) = client.describe()["name"], before[client]
        assert metric(server.metrics(), "requests_total", pipeline=name, status="ok") == ok + 3
        assert metric(client.metrics(), "requests_total") == total + 3
    assert server.metrics().count("# TYPE stageline_requests_total") == 1

    async def ask():
        async with AsyncClient(server.address, "día/2") as client:
            return await client.infer(ONE)

    assert asyncio.run(ask())[0] == -1
    for name, problem in (None, "several pipelines; choose from"), ("lokup", "did you mean"):
        with pytest.raises(InputError, match=problem):
            server.client(pipeline=name).infer(ONE)


def test_one_that_has_failed_or_stands_still_holds_up_no_other(server):
    with pytest.raises(PipelineStopped, match=r"failed to load.*absent\.onnx"):
        server.client(pipeline="absent").infer(ONE)
    assert serving(server.address) and serving(server.address, "pipeline/día/2")
    assert not serving(server.address, "pipeline/absent")
    paths = "/ready", "/ready/d%C3%ADa/2", "/ready/absent", "/ready/other"
    assert [*map(server.probe, paths)] == [200, 200, 503, 404]
    with paused(pids(server.client(pipeline="lookup"))[0]):
        assert server.client(pipeline="día/2").infer(ONE)[0] == -1


def test_tritons_client_sees_the_index_and_streams_to_one_model(server):
    inputs = [triton.InferInput("i", [1], "INT64").set_data_from_numpy(np.array([1]))]
    with triton.InferenceServerClient(server.address) as client:
        index = client.get_model_repository_index().models
        assert [each.state for each in index] == ["READY", "UNAVAILABLE", "READY"]
        assert "absent.onnx" in index[1].reason
        assert client.infer("día/2", inputs).as_numpy("y") == -1
        answers = queue.SimpleQueue()
        client.start_stream(lambda result, error: answers.put(result or error))
        for name in "other", "lookup", "día/2", "lookup":
            client.async_stream_infer(name, inputs)
        unknown, first, elsewhere, last = (answers.get(timeout=30) for _ in range(4))
    assert "unknown model" in str(unknown) and "open another" in str(elsewhere)
    assert first.as_numpy("y") == last.as_numpy("y") == 20


def test_a_reload_brings_one_back_and_the_server_ends_with_the_last(serve, tmp_path):
    server = serve([lookup_config(tmp_path), {"model": str(tmp_path / "neg.onnx")}])
    lookup, other = server.client(pipeline="lookup"), server.client(pipeline="neg")
    with pytest.raises(ConfigError, match=r"neg\.onnx"):
        other.reload()
    negating(tmp_path)
    done = stageline("reload", f"grpc://{server.address}", "neg")
    assert (done.returncode, done.stdout) == (0, "reloaded neg\n"), done.stderr
    lookup.stop()
    assert other.infer(ONE)[0] == -1 and serving(server.address)
    with triton.InferenceServerClient(server.address) as client:
        client.load_model("lookup")
    lookup = server.client(pipeline="lookup")
    assert lookup.infer(ONE)[0] == 20
    lookup.stop()
    other.stop()
    assert server.process.wait(30) == 0


def test_the_first_serves_while_the_second_loads_and_is_drained_by_a_signal(serve, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)")
    slow = {"stages": [{"python": f"{tmp_path}/slow.py:f"}], "sample": ONE}
    server = serve([lookup_config(tmp_path, server={"listen": f"unix:{tmp_path}/s"}), slow], False)
    server.address = f"unix:{tmp_path}/s"
    client = server.client(pipeline="lookup")
    assert client.infer(ONE, timeout=30)[0] == 20 and not serving(server.address)
    client.set_input("i", [1])
    client.run()
    server.process.terminate()
    eventually(lambda: "delivering" in server.log.read_text())
    assert client.get_output()[0] == 20 and server.process.wait(30) == 0


def read(folder, *each_keys):
    for i, keys in enumerate(each_keys):
        (folder / f"{i}.yaml").write_text(yaml.safe_dump({"model": f"m{i}.onnx"} | keys))
    return [configure(folder / f"{i}.yaml") for i in range(len(each_keys))]


def test_server_keys_may_stand_in_any_file_but_must_agree(tmp_path):
    one, other = ({"server": {"max_message": size}} for size in ("1MiB", "2MiB"))
    configs = read(tmp_path, one, {"server": {"max_message": 1 << 20, "allow_stop": False}}, {})
    settings = Repository(configs, {}).settings
    assert (settings.max_message, settings.allow_stop) == (1 << 20, False)
    with pytest.raises(ConfigError, match=r"`server.max_message` .*0\.yaml.*2\.yaml"):
        Repository(configs := read(tmp_path, one, {}, other), {})
    assert Repository(configs, {"max_message": 5}).settings.max_message == 5
    with pytest.raises(ConfigError, match="both named 'm0'"):
        Repository(read(tmp_path, {}, {"name": "m0"}), {})


def test_cores_and_memory_are_shared_out_once_for_all(tmp_path, monkeypatch):
    found = devices.find_devices("cpu")
    small = [found.devices[0]._replace(memory=100_000)]
    machine = found._replace(cores=[*range(8)], quota=8, devices=small)
    monkeypatch.setattr(devices, "find_devices", lambda _: machine)
    text = "g (float[N] x) => (y) { y = Add(x, w) }"
    model = {"model": str(write(tmp_path / "m.onnx", text, w=floats(15_000)))}
    each_keys = model, model | {"stages": [{"cores": "0-1"}]}, model | {"stages": [{"replicas": 2}]}
    configs, allotment = dict(zip("abc", read(tmp_path, *each_keys), strict=True)), Allotment()
    for name, config in configs.items():
        allotment.claim(name, config)
    shares = [
        [(e.cores[0], e.threads) for e in allotment.place(name)[0].replicas] for name in "abc"
    ]
    assert shares == [[(2, 2)], [(0, 2)], [(2, 2)] * 2]
    for name in "ab":
        (tmp_path / name).mkdir()
    allotment.hold("a", configs["a"], make_plan(configs["a"], tmp_path / "a", allotment.place("a")))
    assert allotment.place("a")[0].memory == 100_000
    with pytest.raises(ConfigError, match="of memory"):
        make_plan(configs["b"], tmp_path / "b", allotment.place("b"))


def reloading_slowly(serve, folder, threads, is_stopped):
    """A server whose pipeline `slow` goes on loading once there is a file named `go`."""
    (folder / "slow.py").write_text(source := "def f(i): return {'y': -i}")
    slow = {"name": "slow", "stages": [{"python": f"{folder}/slow.py:f"}], "sample": ONE}
    server = serve([lookup_config(folder), slow])
    client = server.client(pipeline="slow")
    if is_stopped:
        client.stop()
    (folder / "slow.py").write_text(
        f"import os, time\nwith open('{folder}/pid', 'w') as file: print(os.getpid(), file=file)\n"
        f"while not os.path.exists('{folder}/go'): time.sleep(0.01)\n{source}"
    )
    reloaded = threads.submit(client.reload)
    eventually(lambda: (folder / "pid").exists() and (folder / "pid").read_text())
    return server, client, reloaded


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_signal_does_not_wait_for_a_reload(serve, tmp_path, monkeypatch, is_stopped):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with ThreadPoolExecutor() as threads:
        server, _, reloaded = reloading_slowly(serve, tmp_path, threads, is_stopped)
        try:
            server.process.terminate()
            assert server.process.wait(10) == 0
            eventually(lambda: not alive(int((tmp_path / "pid").read_text())))
        finally:
            (tmp_path / "go").touch()
    assert "shutting down" in str(reloaded.exception()) and not [*temporary.glob("stageline-*")]


def test_one_that_is_starting_again_keeps_the_server_and_can_be_stopped_again(serve, tmp_path):
    with ThreadPoolExecutor() as threads:
        server, client, reloaded = reloading_slowly(serve, tmp_path, threads, is_stopped=True)
        try:
            with triton.InferenceServerClient(server.address) as other:
                states = [each.state for each in other.get_model_repository_index().models]
            assert states == ["READY", "LOADING"] and serving(server.address)
            server.client(pipeline="lookup").stop()
        finally:
            (tmp_path / "go").touch()
        reloaded.result()
    assert client.infer(ONE)[0] == -1
    client.stop()
    assert server.process.wait(30) == 0
