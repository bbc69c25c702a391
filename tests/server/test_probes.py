"""What needs no token: the metrics port and health checks."""

import os
import signal
import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc

from tests.support.models import lookup_config
from tests.support.observe import descriptors, eventually, pids
from tests.support.serving import COMMAND, with_limit

HEALTH, KSERVE = "/grpc.health.v1.Health/", "/inference.GRPCInferenceService/"


def test_only_real_paths_are_found_and_readiness_tells_of_a_drain(serve, tmp_path):
    def statuses():
        paths = "/metrics?x=1", "/live", "/livez", "/ready", "/readyz?x", "/", "/healthz", "/ready/"
        return [server.probe(path) for path in paths]

    server = serve(lookup_config(tmp_path))
    assert statuses() == [200, 200, 200, 200, 200, 404, 404, 404]
    client = server.client()
    client.set_input("i", [1])
    client.run()  # the unread result keeps the drain going
    server.process.terminate()
    eventually(lambda: statuses() == [200, 200, 200, 503, 503, 404, 404, 404])
    client.get_output()


def test_idle_connections_for_metrics_keep_out_neither_a_probe_nor_a_new_worker(serve, tmp_path):
    server = serve(lookup_config(tmp_path), command=["prlimit", "--nofile=256", *COMMAND])
    client, url = server.client(), urlsplit(server.metrics_url)
    worker, before = pids(client)[0], descriptors(server.process.pid)
    with ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection((url.hostname, url.port))).send(b"GET /")
        assert server.probe("/ready") == 200
        assert descriptors(server.process.pid) <= before + 256 // 8 + 1
        os.kill(worker, signal.SIGKILL)
        assert client.infer({"i": [1]}, timeout=60)[0] == 20


def test_idle_health_checks_give_way_and_do_not_delay_the_exit(serve, tmp_path):
    config = lookup_config(tmp_path, shutdown={"drain_timeout": "5m"})
    server, release = serve(config, command=with_limit("gate", "MAX_CALLS", 4)), threading.Event()

    def silent():
        release.wait()
        yield from ()

    with grpc.insecure_channel(server.address) as channel, ExitStack() as stack:
        stack.callback(release.set)
        idle = []
        for method in f"{HEALTH}Check", f"{HEALTH}Watch", f"{KSERVE}ServerReady":
            call = channel.stream_stream(method)
            idle.extend(call(silent()) for _ in range(50))
            eventually(lambda: sum(each.done() for each in idle[-50:]) == 46)
            assert next(call(iter([b""]), timeout=30)) == b"\x08\x01"  # serving, or ready
        assert server.client().infer({"i": [1]})[0] == 20
        server.process.terminate()
        assert server.process.wait(30) == 0
