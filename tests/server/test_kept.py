"""Calls that a client keeps for one `infer` after another."""

import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

import stageline.client.kept
import stageline.client.steps
from stageline.client import Client, PipelineStopped
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_result
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.support.models import lookup_config
from tests.support.observe import counted, eventually, metric, paused, pids
from tests.support.serving import Relay, code, serving, tensor, with_limit


def request(i, **fields):
    return pb.InferRequest(inputs=[tensor(i)], **fields)


def idle_call(channel):
    """A call that has had a result, and the queue of its further requests."""
    requests = queue.SimpleQueue()
    requests.put(request(1))
    call = PipelineStub(channel).InferEach(iter(requests.get, None))
    assert read_result(next(call))[0] == 20
    return call, requests


@pytest.fixture
def lasting(monkeypatch):
    monkeypatch.setattr(stageline.client.kept, "LIFETIME", 300)


def test_a_call_answers_one_request_after_another_until_one_fails(default_server):
    with grpc.insecure_channel(default_server.address) as channel:
        call = PipelineStub(channel).InferEach(map(request, [1, 2, 5000, 3]))
        assert [read_result(next(call))[0] for _ in range(2)] == [20, 30]
        assert code(next, call) == "INTERNAL"


def test_each_request_has_its_own_timeout(default_server):
    with grpc.insecure_channel(default_server.address) as channel:
        call, requests = idle_call(channel)
        with paused(pids(default_server.client())[0]):
            requests.put(request(1, timeout_seconds=0.05))
            assert code(next, call) == "DEADLINE_EXCEEDED"
        requests.put(None)


def test_a_client_uses_one_call_for_many_requests(default_server, lasting):
    with closing(Relay(default_server.address)) as relay, Client(relay.address) as client:
        client.infer({"i": [0]})
        ((call,),) = client._kept._idle.values()
        assert [client.infer({"i": [i]})[0] for i in range(1, 20)] == list(range(20, 210, 10))
        assert [*client._kept._idle.values()] == [[call]]
        relay.lose_reply.set()
        with pytest.raises(PipelineStopped, match="cannot reach"):
            client.infer({"i": [1]})


def test_a_client_ends_its_idle_calls(default_server):
    client = default_server.client()
    client.infer({"i": [1]})
    ((call,),) = client._kept._idle.values()
    eventually(call._call.done)
    assert client.infer({"i": [2]})[0] == 30


def test_idle_calls_keep_out_no_other_and_hold_up_no_drain(serve, tmp_path):
    config = lookup_config(tmp_path, shutdown={"drain_timeout": "5m"})
    server = serve(config, command=with_limit("limits", "MAX_CALLS", 2))
    with grpc.insecure_channel(server.address) as channel:
        calls = []
        for _ in range(5):
            calls.append(idle_call(channel))
            assert server.client().infer({"i": [2]}, timeout=30)[0] == 30
        server.process.terminate()
        assert server.process.wait(30) == 0
        for _, requests in calls:
            requests.put(None)


def test_a_server_that_drains_ends_a_kept_call_and_leaves_its_request_to_another(serve, tmp_path):
    server = serve(lookup_config(tmp_path, shutdown={"drain_timeout": "5m"}))
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(1) as other:
        (call, requests), client = idle_call(channel), server.client()
        with paused(pids(client)[0]):
            accepted = other.submit(client.infer, {"i": [2]})
            eventually(lambda: metric(server.metrics(), "requests_in_flight") == 1)
            server.process.terminate()
            eventually(lambda: not serving(server.address))
            requests.put(request(3))
            assert not list(call)
        assert accepted.result(30)[0] == 30
        requests.put(None)


def test_a_request_runs_once_though_the_server_keeps_few_calls(serve, tmp_path):
    server = serve(lookup_config(tmp_path), command=with_limit("limits", "MAX_IDLE", 1))
    client = server.client()
    with grpc.insecure_channel(server.address) as channel:
        calls = [idle_call(channel) for _ in range(2)]
        eventually(lambda: any(call.done() for call, _ in calls))
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda i: client.infer({"i": [i]}), range(200)))
        assert [call.code() for call, _ in calls if call.done()] == [grpc.StatusCode.OK]
        for _, requests in calls:
            requests.put(None)
    assert [each[0] for each in results] == list(range(10, 2010, 10))
    assert counted(server, "ok") == 202


def test_a_client_goes_on_with_a_server_that_has_restarted(serve, tmp_path, lasting):
    config = lookup_config(tmp_path, server={"listen": f"unix:{tmp_path}/socket"})
    first = serve(config)
    client = first.client()
    client.infer({"i": [1]})
    first.process.kill()
    first.process.wait()
    serve(config)
    assert client.infer({"i": [2]})[0] == 30


def test_a_server_that_does_not_answer_is_given_up_on(default_server, monkeypatch):
    client = default_server.client()
    client.infer({"i": [1]})
    monkeypatch.setattr(stageline.client.steps, "_GRACE", 0.1)
    with paused(default_server.process.pid), pytest.raises(TimeoutError, match="did not answer"):
        client.infer({"i": [2]}, timeout=0.1)
    assert client.infer({"i": [3]})[0] == 40


_FORKS = """
import atexit, os, sys

atexit.register(lambda: print(client.infer({"i": [4]})[0][0]))  # it runs after the client's own
from stageline.client import Client, kept

kept.LIFETIME = 300
client = Client(sys.argv[1])
client.infer({"i": [1]})
if not os.fork():
    os._exit(int(Client(sys.argv[1]).infer({"i": [2]}, timeout=20)[0][0]))
print(os.waitstatus_to_exitcode(os.wait()[1]), [*client._kept._idle.values()][0][0]._call.done())
print(client.infer({"i": [3]})[0][0])
"""


def test_a_program_may_fork_or_exit_right_after_a_request(default_server):
    command = [sys.executable, "-c", _FORKS, default_server.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.split()) == (0, ["30", "True", "40.0", "50.0"]), (
        done.stderr
    )
