"""Clients that send too much, read nothing, give up or lose their connection."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from stageline.client import Client, NothingPending, PipelineFull, PipelineStopped
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.pipeline_pb2_grpc import PipelineStub
from tests.support.models import lookup_config, ran, tricky_config
from tests.support.observe import counted, eventually, metric, paused, pids
from tests.support.serving import Relay, serving, tensor, with_limit


def test_clients_that_never_read_are_held_back_and_hold_up_nobody(serve, tmp_path):
    server = serve(lookup_config(tmp_path, server={"max_buffered": "4MiB"}, queue={"depth": 64}))
    client, large = server.client(), pb.StreamRequest(inputs=[tensor(1, 250_000)])
    # The receiving side's buffer would otherwise grow, and do the reading for them.
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        calls = [PipelineStub(channel).Stream(itertools.repeat(large)) for _ in range(6)]
        eventually(lambda: counted(server, "ok") >= 12)
        for _ in range(300):
            assert client.infer({"i": [2]})[0] == 30
        assert len(list(client.stream([{"i": [1] * 250_000}] * 20))) == 20
        assert counted(server, "ok") - 320 < 100  # of a megabyte each; the window alone is 260 each
        assert all(next(call).result.outputs[0].shape == [250_000] for call in calls * 20)
    eventually(lambda: metric(server.metrics(), "requests_in_flight") == 0)


def test_waiting_bytes_are_bounded_and_small_calls_still_pass(serve, tmp_path):
    server = serve(lookup_config(tmp_path, server={"max_buffered": "16MiB"}))
    client, large = server.client(), pb.InferRequest(inputs=[tensor(1, 125_000)])
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor() as threads:
        with paused(pids(client)[0]):
            calls = [PipelineStub(channel).Infer.future(large) for _ in range(20)]
            eventually(lambda: sum(call.done() for call in calls) == 15)
            assert serving(server.address) and client.describe()
            assert all("max_buffered" in call.details() for call in calls if call.done())
            assert counted(server, "rejected") == 15
            # These two wait, the one in the client and the other in its stream.
            patient = threads.submit(client.infer, {"i": np.ones(125_000, np.int64)})
            streamed = threads.submit(list, client.stream([{"i": np.ones(125_000, np.int64)}]))
            eventually(lambda: counted(server, "rejected") > 16)
        assert sum(call.exception() is None for call in calls) == 5
        assert patient.result()[0].size == streamed.result()[0][0].size == 125_000
    assert client.infer({"i": np.ones(3_000_000, np.int64)})[0].size == 3_000_000  # when alone


def test_a_hoarder_whose_results_overshoot_its_share_holds_up_only_itself(serve, tmp_path):
    server = serve(lookup_config(tmp_path, queue={"unread": "1MiB"}))
    hoarder, other = server.client(), server.client()
    hoarder.set_input("i", np.ones(200_000, np.int64))
    with paused(pids(other)[0]):
        for _ in range(4):
            hoarder.run()
    eventually(lambda: counted(server, "ok") == 4)
    other.set_input("i", [1])
    other.run(timeout=0)


def test_a_watcher_of_health_that_reads_nothing_does_not_hold_up_a_restart(serve, tmp_path):
    server = serve(lookup_config(tmp_path))
    client = server.client()
    with closing(Relay(server.address)) as relay, grpc.insecure_channel(relay.address) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == HealthCheckResponse.SERVING
        relay.stall_after = 1 << 20
        clogging = PipelineStub(channel).Infer.future(
            pb.InferRequest(inputs=[tensor(1, 9_000_000)])
        )
        eventually(lambda: relay.stall_after < 0)
        os.kill(pids(client)[0], signal.SIGKILL)
        assert client.infer({"i": [1]}, timeout=20)[0] == 20 and serving(server.address, "liveness")
        relay.flowing.set()
        assert [next(watch).status for _ in range(2)] == [2, 1]  # not serving, serving
        clogging.cancel()


def test_a_closed_client_leaves_no_inputs_behind(strict_server):
    server = strict_server
    first, second, large = server.client(), server.client(), np.ones(100_000, np.int64)
    for _ in range(200):  # no two of these messages fit at once
        first.set_input("i", large)
    with pytest.raises(PipelineFull, match="too many inputs"):
        second.set_input("i", large)
    first.close()
    second.set_input("i", large)
    second.close()


def test_no_kind_of_call_keeps_out_another(default_server):
    server = default_server
    client, release = server.client(), threading.Event()

    def silent():
        release.wait()
        yield from ()

    with grpc.insecure_channel(server.address) as channel, paused(pids(client)[0]):
        stub, request = PipelineStub(channel), pb.InferRequest(inputs=[tensor(1)])
        streams = [stub.Stream(silent()) for _ in range(520)]
        eventually(lambda: sum(call.done() for call in streams) == 8)
        calls = [stub.Infer.future(request) for _ in range(520)]
        eventually(lambda: sum(call.done() for call in calls) == 8)
        refusals = {call.code().name for call in streams + calls if call.done()}
        assert refusals == {"RESOURCE_EXHAUSTED"}
        assert serving(server.address) and metric(client.metrics(), "queue_depth") == 4
        release.set()
    assert client.infer({"i": [1]})[0] == 20


def test_connections_are_limited(serve, tmp_path):
    server = serve(lookup_config(tmp_path), command=with_limit("ports", "MAX_CONNECTIONS", 3))
    clients = [server.client() for _ in range(4)]
    assert all(client.describe() for client in clients[:3])
    with pytest.raises(PipelineStopped, match="cannot reach"):
        clients[3].describe()
    clients[3].close()  # or it would try again, and might take the place that comes free
    clients[0].close()
    assert serving(server.address)


def test_work_that_nobody_waits_for_is_not_computed_and_all_room_comes_back(serve, tmp_path):
    server = serve(tricky_config(tmp_path))
    client = server.client()
    x = pb.Tensor(name="x", dtype=pb.INT64, shape=[1], data=(99).to_bytes(8, "little"))
    request = pb.InferRequest(inputs=[x])
    with paused(pids(client)[1]):
        for _ in range(10):
            with grpc.insecure_channel(server.address) as channel:
                stub = PipelineStub(channel)
                expiring = [stub.Infer.future(request, timeout=0.1) for _ in range(34)]
                cancelled = [stub.Infer.future(request) for _ in range(33)]
                _disconnected = [stub.Infer.future(request) for _ in range(33)]
                assert all(call.exception() for call in expiring)
                eventually(lambda: metric(server.metrics(), "requests_in_flight") > 1)
                assert all(call.cancel() for call in cancelled)
            eventually(lambda: metric(server.metrics(), "requests_in_flight") == 0)
        assert counted(server, "cancelled") > 10
    assert client.infer({"x": [1]})[0] == 2
    assert 99 not in ran(tmp_path)
    client.set_input("x", [1])
    with paused(pids(client)[2]):
        for _ in range(13):  # four before each stage, and one running
            client.run(timeout=10)


def test_a_lost_reply_does_not_put_results_out_of_step(default_server):
    server = default_server
    with closing(Relay(server.address)) as relay, Client(relay.address) as client:

        def run(i):
            client.set_input("i", [i])
            return client.run()

        def lose(call):
            relay.lose_reply.set()
            with pytest.raises(PipelineStopped):
                call()
            eventually(reconnected)

        def reconnected():
            try:
                return client.describe()
            except PipelineStopped:
                return None

        first = run(1)
        lose(client.run)
        session = client._steps._session
        for _ in range(2000):  # as many retries as failed meanwhile
            session.lose(session.new_tag())
        assert len(session.lost) == 1
        second = run(2)
        lose(client.get_output)
        results = [client.get_output() for _ in range(2)]
        assert [(each.id, each[0][0]) for each in results] == [(first, 20), (second, 30)]
        assert second == first + 2  # the lost one had been accepted
        with pytest.raises(NothingPending):
            client.get_output()
