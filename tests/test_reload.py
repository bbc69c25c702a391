"""A new version takes over, in one program and in a server."""

import itertools
import os
import queue
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as triton

from stageline.client import ConfigError, InputError, StagelineError
from stageline.common.waiting import Wait
from stageline.server.http import plain
from stageline.server.http.routes import Call
from tests.server.test_sequences import append
from tests.server.test_sequences import configured as digits
from tests.support.decoders import plain_loop, write_decoder
from tests.support.models import lookup_config, write
from tests.support.observe import alive, eventually, metric, paused, pids
from tests.support.serving import build, write_config

# The second takes the same names in another order and another type.
SUBTRACTS = "g (int32[N] a, int32[N] b) => (y) { d = Sub(a, b) y = Add(d, w) }"
SWAPPED = "g (int64[N] b, int64[N] a) => (y) { d = Sub(a, b) e = Identity(d) y = Add(e, w) }"


@pytest.fixture(params=["local", "grpc"])
def run(request, start, serve, tmp_path):
    """Starts a file. `change` rewrites that, and reloads."""

    def started(config):
        folder = (server := serve(config)).log.parent if request.param == "grpc" else tmp_path
        calls = server.client() if request.param == "grpc" else start(write_config(folder, config))

        def change(config):
            write_config(folder, config)
            calls.reload()

        return SimpleNamespace(calls=calls, change=change, folder=folder)

    return started


def version(folder, number, **keys):
    """It gives a - b + number."""
    text, dtype = (SWAPPED, np.int64) if number % 2 else (SUBTRACTS, np.int32)
    stages = [{"name": "sub", "until": "d"}, {"replicas": 2}] if number % 2 else [{"name": "sub"}]
    model = write(folder / f"v{number}.onnx", text, w=np.array(number, dtype))
    return {"model": str(model), "stages": stages, **keys}


def request_for(i):
    return {"a": [2000 * i], "b": [1000 * i]}


def test_no_request_is_lost_doubled_or_reordered_and_none_goes_back(run, tmp_path):
    running, over = run(version(tmp_path, 0)), threading.Event()
    calls = running.calls

    def inferred(requests):
        return map(calls.infer, requests)

    def in_steps(requests):
        for request in requests:
            for name, value in request.items():
                calls.set_input(name, value)
            calls.run()
            yield calls.get_output()

    def check(way):
        numbers = itertools.takewhile(lambda _: not over.is_set(), itertools.count())
        requests, seen = map(request_for, numbers), []
        for i, result in enumerate(way(requests)):
            assert result["y"].item() // 1000 == i
            seen.append((result.id, result["y"].item() % 1000))
        return seen

    with ThreadPoolExecutor(8) as threads:
        ways = calls.stream, calls.stream, in_steps, *[inferred] * 4
        checks = [threads.submit(check, way) for way in ways]
        try:
            for number in range(1, 5):
                before, batching = pids(calls), {"max_size": 4} if number == 2 else None
                running.change(version(tmp_path, number, batching=batching, queue={"depth": 1}))
                assert calls.infer(request_for(0))["y"] == number and not any(map(alive, before))
        finally:
            over.set()
    seen = [each.result() for each in checks]
    assert all(own == sorted(own, key=lambda each: each[1]) for own in seen)
    assert {number for own in seen for _, number in own} >= {0, 1, 2, 3}
    ids, text = [id for own in seen for id, _ in own], calls.metrics()
    assert len(set(ids)) == len(ids) == metric(text, "requests_total") - 4
    assert metric(text, "stage_seconds_count", stage="sub", phase="compute") == len(ids) + 4
    assert metric(text, "reloads_total", pipeline="v0", status="ok") == 4


def test_a_request_that_waits_through_a_reload_is_checked_for_the_new_version(start, tmp_path):
    pipeline = start(version(tmp_path, 0, queue={"depth": 1}))
    engine = pipeline._engine
    with ThreadPoolExecutor(8) as threads:
        with paused(pids(pipeline)[0]):
            answers = [threads.submit(pipeline.infer, request_for(i)) for i in range(5)]
            eventually(lambda: len([*engine._waiting]) == 3)
            threads.submit(pipeline.reload, version(tmp_path, 1))
            eventually(lambda: sum(each.done() for each in answers) == 3)
        found = [each.result()["y"].item() - 1000 * i for i, each in enumerate(answers)]
    assert sorted(found) == [0, 0, 1, 1, 1]


def test_after_a_failure_the_old_version_goes_on_and_the_caller_learns_why(run, tmp_path):
    running = run(config := lookup_config(tmp_path))
    calls, workers = running.calls, pids(running.calls)
    text = "g (int64[N] i) => (y) <int64 far = {5}> { j = Add(i, far) y = Gather(t, j) }"
    failing = {"model": str(write(tmp_path / "fails.onnx", text, t=np.zeros(2)))}
    for changed, problem in [
        (config | {"devcies": 1}, "devices"),
        ({"model": "absent.onnx"}, "absent"),
        (failing, "warm-up"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            running.change(changed)
        assert calls.infer({"i": [1]})[0] == 20 and pids(calls) == workers
    assert metric(calls.metrics(), "reloads_total", status="error") == 3


def test_an_edited_stage_does_not_reach_the_old_version_when_that_restarts(start, tmp_path):
    (tmp_path / "f.py").write_text("def f(i): return {'y': i + 1}")
    pipeline = start({"stages": [{"python": f"{tmp_path}/f.py:f"}], "sample": {"i": [1]}})
    (tmp_path / "f.py").write_text("def f(i): return {'y': i +")
    with pytest.raises(ConfigError, match="SyntaxError"):
        pipeline.reload()
    os.kill(*pids(pipeline), signal.SIGKILL)
    assert pipeline.infer({"i": [1]}, timeout=30)[0] == 2


def test_a_sequence_finishes_where_it_began(run, tmp_path):
    running = run(digits(tmp_path))
    with running.calls.sequence() as old:
        append(old, 1)
        running.change(version(tmp_path, 0))
        assert append(old, 2) == 12 and running.calls.infer(request_for(1))["y"] == 1000
        with pytest.raises(InputError, match="no sequences"):
            running.calls.sequence()


def test_an_answer_finishes_where_it_began_and_one_that_waits_goes_to_the_new_model(run, tmp_path):
    old, new = (write_decoder(tmp_path / str(n), layers=n, context=512) for n in (1, 2))
    running = run({"model": str(old), "generate": {"max_sequences": 1}})
    calls = running.calls
    with ThreadPoolExecutor() as threads:
        with paused(pids(calls)[0]):
            begun, waiting = (calls.generate("Hello", max_tokens=9) for _ in range(2))
            changed = threads.submit(running.change, {"model": str(new), "generate": {}})
            assert [token.id for token in waiting] == plain_loop(new, "Hello", 9)
        assert [token.id for token in begun] == plain_loop(old, "Hello", 9)
        changed.result()


def test_a_pipeline_takes_a_bundle_rereads_its_keys_and_keeps_only_what_it_needs(start, tmp_path):
    (tmp_path / "f.py").write_text("def f(i): return {'y': i + 1}")
    pipeline = start({"stages": [{"python": f"{tmp_path}/f.py:f"}], "sample": {"i": [1]}})
    (tmp_path / "f.py").write_text("def f(i): return {'y': i + 2}")
    pipeline.reload()
    assert pipeline.infer({"i": [1]})[0] == 3
    pipeline.reload(build(write_config(tmp_path, version(tmp_path, 1)), tmp_path / "a.stageline"))
    pipeline.load_params({"w": np.array(7)})
    assert pipeline.infer(request_for(0))[0] == 7 and pipeline.describe()["name"] == "v1"
    pipeline.reload()
    assert pipeline.infer(request_for(0))[0] == 1 and (tmp_path / "f.py").exists()
    files = pipeline._engine.files
    assert len([*files.folder.iterdir()]) == 1 and all(path.exists() for path in files._held)


def test_a_server_keeps_its_names_and_ports_and_may_forbid_reloads(serve, tmp_path):
    server = serve(config := lookup_config(tmp_path))
    for keys, named in ({"name": "new"}, "name"), ({"server": {"max_message": 999}}, "max_message"):
        write_config(server.log.parent, config | keys)
        with pytest.raises(ConfigError, match=f"{named}` takes a restart"):
            server.client().reload()
    with pytest.raises(StagelineError, match="allow_stop"):
        serve(config | {"server": {"allow_stop": False}}).client().reload()


@pytest.mark.parametrize("streamed", [False, True])
def test_tritons_sequence_finishes_where_it_began(serve, tmp_path, streamed):
    server, answers = serve(digits(tmp_path) | {"name": "m"}), queue.SimpleQueue()

    def change(config):
        write_config(server.log.parent, config)
        client.load_model("m")

    def ask(digit, output, **flags):
        inputs = [triton.InferInput("i", [1], "INT64").set_data_from_numpy(np.array([digit]))]
        flags["outputs"] = [triton.InferRequestedOutput(output)]
        if not streamed:
            return client.infer("m", inputs, **flags).as_numpy(output).item()
        client.async_stream_infer("m", inputs, **flags)
        return answers.get(timeout=30).as_numpy(output).item()

    with triton.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: answers.put(result or error))
        assert ask(1, "y", sequence_id=7, sequence_start=True) == 1
        change({"model": str(write(tmp_path / "n.onnx", "g (int64[N] i) => (z) { z = Neg(i) }"))})
        assert ask(2, "y", sequence_id=7, sequence_end=True) == 12
        assert ask(3, "z") == ask(3, "z", sequence_id=7) == -3
        change(digits(tmp_path))
        assert ask(4, "y", sequence_id=7, sequence_start=True) == 4


def test_plain_json_that_waits_through_a_reload_is_read_for_the_new_types(start, tmp_path):
    def negating(kind):
        path = write(tmp_path / f"{kind}.onnx", f"g ({kind}[N] x) => (y) {{ y = Neg(x) }}")
        return {"model": str(path), "queue": {"depth": 1}}

    engine = (pipeline := start(negating("float")))._engine
    repository = SimpleNamespace(find=lambda _: SimpleNamespace(engine=engine))
    calls = [Call(repository, None, "", {}, b'{"x": [0.1]}', Wait()) for _ in range(3)]
    with ThreadPoolExecutor() as threads, paused(pids(pipeline)[0]):
        replies = [threads.submit(plain.ROUTES[0].handler, call) for call in calls]
        eventually(lambda: engine._waiting)
        threads.submit(pipeline.reload, negating("double"))
        (first,), _ = wait(replies, return_when=FIRST_COMPLETED)
    assert first.result().parts == [b'{"y":[-0.1]}']
