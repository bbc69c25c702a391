import ctypes
import os
import queue
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from stageline.client import (
    Client,
    InputError,
    PipelineFull,
    PipelineStopped,
    Result,
    StagelineError,
)
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.support.models import lookup_config
from tests.support.observe import (
    alive,
    counted,
    cpu_seconds,
    eventually,
    metric,
    paused,
    pids,
    state,
)
from tests.support.serving import Relay, code, serving, tensor


@pytest.fixture
def lookup(serve, tmp_path):
    return lambda **keys: serve(lookup_config(tmp_path, **keys))


def test_a_plain_grpc_client_finds_the_service_and_gets_the_stated_codes(strict_server):
    server = strict_server
    assert all(serving(server.address, name) for name in ("", "liveness", "stageline.v1.Pipeline"))
    with grpc.insecure_channel(server.address) as channel:
        found = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(
            "stageline.v1.Pipeline"
        )
        methods = "SetInput Run GetOutput Stop Infer InferEach Stream StreamLatest"
        methods += " OpenSequence CloseSequences Generate Reload Describe"
        assert [method.name for method in found.service[0].method] == methods.split()

        stub = PipelineStub(channel)
        session = stub.SetInput(pb.SetInputRequest(inputs=[tensor(1)])).session
        large = pb.Tensor(name="i", dtype=pb.INT64, shape=[1 << 18], data=bytes(2 << 20))
        assert code(stub.Infer, pb.InferRequest(inputs=[tensor(1)] * 2)) == "INVALID_ARGUMENT"
        assert code(stub.Infer, pb.InferRequest(inputs=[tensor(5000)])) == "INTERNAL"
        assert code(stub.Infer, pb.InferRequest(inputs=[large])) == "RESOURCE_EXHAUSTED"
        assert code(stub.GetOutput, pb.GetOutputRequest(session=session)) == "FAILED_PRECONDITION"
        assert code(stub.Run, pb.RunRequest(session="guessed")) == "NOT_FOUND"
        assert code(stub.Stop, pb.StopRequest()) == "PERMISSION_DENIED"
        stub.Run(pb.RunRequest(session=session))
    with grpc.insecure_channel(server.address) as reconnected:
        result = PipelineStub(reconnected).GetOutput(pb.GetOutputRequest(session=session))
    assert np.frombuffer(result.outputs[0].data, "<f4") == 20

    with pytest.raises(InputError, match="max_message"):
        server.client().infer({"i": np.zeros(1 << 18, np.int64)})
    with pytest.raises(StagelineError, match="allow_stop"):
        server.client().stop()


def test_clients_have_their_own_inputs_results_and_share_of_the_unread(strict_server):
    server = strict_server
    hoarder, other = server.client(), server.client()
    hoarder.set_input("i", [1])
    other.set_input("i", [2])
    before = counted(server, "ok")
    hoarder.run()
    eventually(lambda: counted(server, "ok") == before + 1)
    with pytest.raises(PipelineFull):
        hoarder.run(timeout=0)
    other.run(timeout=0)
    assert (other.get_output()[0], hoarder.get_output()[0]) == (30, 20)


def test_a_call_whose_deadline_passes_is_cancelled_and_takes_no_result(default_server):
    server = default_server
    client, before = server.client(), counted(server, "cancelled")
    with grpc.insecure_channel(server.address) as channel:
        stub = PipelineStub(channel)
        session = stub.SetInput(pb.SetInputRequest(inputs=[tensor(1)])).session
        fetch = pb.GetOutputRequest(session=session)
        with paused(pids(client)[0]):
            id = stub.Run(pb.RunRequest(session=session)).id
            infer = pb.InferRequest(inputs=[tensor(1)])
            calls = stub.GetOutput.future(fetch, timeout=1.5), stub.Infer.future(infer, timeout=1.5)
            assert {call.code().name for call in calls} == {"DEADLINE_EXCEEDED"}
            eventually(lambda: counted(server, "cancelled") == before + 1)
        assert stub.GetOutput(fetch).id == id


def test_health_answers_beside_many_open_streams_and_an_idle_server_rests(default_server):
    server = default_server
    client, camera = server.client(), queue.SimpleQueue()

    def source():
        yield {"i": [1]}
        camera.get()

    streams = [client.stream(source()) for _ in range(100)]
    assert all(next(stream)[0] == 20 for stream in streams)
    assert serving(server.address)
    before = cpu_seconds(server.process.pid)
    time.sleep(2)
    assert cpu_seconds(server.process.pid) - before < 0.1
    for stream in streams:
        stream.close()
        camera.put(None)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, "Stop"])
def test_draining_refuses_only_new_work_and_ends_when_all_is_fetched(lookup, how):
    server = lookup(shutdown={"drain_timeout": "5m"})
    client = server.client()
    workers = pids(client)
    client.set_input("i", [1])
    with ThreadPoolExecutor() as threads, paused(workers[0]):
        ids = [client.run() for _ in range(3)]
        inferring = threads.submit(client.infer, {"i": [2]})
        eventually(lambda: metric(client.metrics(), "queue_depth") == 3)
        if how == "Stop":
            threads.submit(server.client().stop)
        else:
            for pid in server.process.pid, *workers:  # as a service manager would
                os.kill(pid, how)
        eventually(lambda: not serving(server.address))
        eventually(lambda: "delivering" in server.log.read_text())
        assert serving(server.address, "liveness")
        with pytest.raises(PipelineStopped):
            client.run()
    assert inferring.result()[0] == 30
    eventually(lambda: not any(map(alive, workers)))
    assert server.process.poll() is None
    assert [client.get_output().id for _ in ids] == ids
    assert server.process.wait(30) == 0
    assert not server.process.stdout.read()


@pytest.mark.parametrize(("drain_timeout", "signals"), [("300ms", 1), ("5m", 2)])
def test_the_drain_timeout_or_a_second_signal_ends_a_hung_server(lookup, drain_timeout, signals):
    server = lookup(shutdown={"drain_timeout": drain_timeout})
    client = server.client()
    workers = pids(client)
    client.set_input("i", [1])
    with ThreadPoolExecutor() as threads, paused(workers[0]):
        client.run()
        waiting = threads.submit(client.get_output)
        for _ in range(signals):
            server.process.send_signal(signal.SIGINT)
            eventually(lambda: "delivering" in server.log.read_text())
        assert server.process.wait(30) == 0
    assert isinstance(waiting.exception(), PipelineStopped)
    assert not any(map(alive, workers))


def test_the_caller_of_stop_keeps_its_results_after_the_server_is_gone(lookup):
    server = lookup()
    client = server.client()
    client.set_input("i", [1])
    ids = [client.run() for _ in range(300)]
    client.infer({"i": [1]})
    client.stop(timeout=0)
    assert server.process.wait(30) == 0
    assert [client.get_output().id for _ in ids] == ids


def test_unread_results_delay_an_idle_exit(lookup):
    server = lookup(shutdown={"idle_timeout": "2s"})
    client = server.client()
    client.set_input("i", [1])
    client.run()
    time.sleep(3)
    assert serving(server.address)
    assert client.get_output()[0] == 20
    assert server.process.wait(30) == 0


def test_a_loading_server_is_alive_but_not_ready_and_stops_on_a_signal(serve, tmp_path):
    os.mkfifo(slow := tmp_path / "slow.onnx")
    address = f"unix:{tmp_path}/socket"
    server = serve({"model": str(slow), "server": {"listen": address}}, wait=False)
    assert serving(address, "liveness") and not serving(address)
    with Client(address) as client, pytest.raises(PipelineStopped, match="still loading"):
        client.describe()
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_an_address_that_is_taken_is_refused(default_server, lookup, serve, tmp_path):
    on_tcp, on_unix = default_server, lookup(server={"listen": f"unix:{tmp_path}/socket"})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken = f"127.0.0.1:{listener.getsockname()[1]}"
        for key, address in (
            ("listen", on_tcp.address),
            ("listen", on_unix.address),
            ("metrics", taken),
        ):
            second = serve(lookup_config(tmp_path, server={key: address}), wait=False)
            assert second.process.wait(30) == 2
            assert f"cannot listen on {address}: Address already in use" in second.log.read_text()
    assert on_unix.client().infer({"i": [1]})[0] == 20


def test_closing_a_client_only_disconnects(default_server):
    server = default_server
    with server.client() as client:
        client.infer({"i": [1]})
    with pytest.raises(PipelineStopped, match="has been closed"):
        client.infer({"i": [1]})
    assert server.client().infer({"i": [1]})[0] == 20


def test_the_timeout_of_a_stop_may_exceed_the_drain_timeout(lookup):
    client = lookup(shutdown={"drain_timeout": 0}).client()
    client.set_input("i", [1])
    with ThreadPoolExecutor() as threads, paused(pids(client)[0]):
        client.run()
        stopping = threads.submit(client.stop, timeout=60)
        with pytest.raises(TimeoutError):
            stopping.result(timeout=1)
    assert client.get_output()[0] == 20


def test_a_draining_server_waits_for_a_reply_that_is_slow_to_leave(lookup):
    server = lookup()
    count = 5_000_000
    with closing(Relay(server.address)) as relay, Client(relay.address) as client:
        relay.stall_after = 1 << 20
        client.set_input("i", np.zeros(count, np.int8))
        client.run()
        threading.Timer(4, relay.flowing.set).start()
        client.stop()
        assert client.get_output()[0].sum(dtype=float) == 10 * count
    assert server.process.wait(30) == 0


def test_an_oversized_item_fails_alone_in_a_stream(strict_server):
    items = [{"i": np.ones(n, np.int64)} for n in (1, 1 << 18, 1)]
    answers = list(strict_server.client().stream(items, return_errors=True))
    assert [type(answer) for answer in answers] == [Result, InputError, Result]


def test_a_signal_that_another_thread_takes_stops_the_server(serve, tmp_path):
    server = serve(lookup_config(tmp_path))
    eventually(lambda: state(server.process.pid) == "S")
    threads = [int(each.name) for each in Path(f"/proc/{server.process.pid}/task").iterdir()]
    assert ctypes.CDLL(None).tgkill(threads[0], threads[-1], signal.SIGTERM) == 0
    assert server.process.wait(10) == 0
