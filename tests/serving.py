"""A real `stageline serve` process."""

import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from stageline.client import Client
from stageline.proto import pipeline_pb2 as pb

COMMAND = [sys.executable, "-m", "stageline.cli"]
ANY_PORT = {"listen": "127.0.0.1:0", "metrics": "127.0.0.1:0"}


def write_config(folder, config):
    path = folder / "pipeline.yaml"
    path.write_text(yaml.safe_dump(config | {"server": ANY_PORT | config.get("server", {})}))
    return path


def stageline(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def serving(address, service=""):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        response = health_pb2_grpc.HealthStub(channel).Check(request, 30, wait_for_ready=True)
    return response.status == response.SERVING


def code(call, request, **options):
    """The status of a call, or of a stream once it has been read."""
    try:
        if isinstance(response := call(request, **options), Iterator):
            list(response)
    except grpc.RpcError as failure:
        return failure.code().name
    return "OK"


def tensor(i, count=1):
    data = i.to_bytes(8, "little") * count
    return pb.Tensor(name="i", dtype=pb.INT64, shape=[count], data=data)


class Server:
    def __init__(self, folder, config, command=COMMAND):
        self.log = folder / "server.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", write_config(folder, config)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._clients = []

    def ready(self):
        line = self.process.stdout.readline()
        match = re.fullmatch(r"ready grpc=(\S+) metrics=(http://\S+/metrics)\n", line)
        assert match, self.log.read_text()
        self.address, self.metrics_url = match.groups()
        return self

    def client(self, **credentials):
        self._clients.append(Client(self.address, **credentials))
        return self._clients[-1]

    def scrape(self):
        with urllib.request.urlopen(self.metrics_url, timeout=10) as response:
            return response.read().decode()

    def probe(self, path):
        try:
            with urllib.request.urlopen(self.metrics_url.replace("/metrics", path)) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def close(self):
        for client in self._clients:
            client.close()
        self.process.terminate()
        try:
            self.process.wait(1)
        except subprocess.TimeoutExpired:
            self.process.send_signal(2)  # a second signal stops it at once
            self.process.wait(30)
        self.process.stdout.close()
        assert "Traceback" not in self.log.read_text()


@contextmanager
def slow_link(address, pause):
    """A relay to a server of ours for one connection, which stalls after a megabyte of replies."""

    def relay(source, target, stall_after):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
                if 0 <= stall_after < len(data):
                    time.sleep(pause)
                stall_after -= len(data)
            target.shutdown(socket.SHUT_WR)

    def connect():
        with listener.accept()[0] as client, socket.create_connection(address.split(":")) as server:
            listener.close()
            threading.Thread(target=relay, args=(client, server, -1), daemon=True).start()
            relay(server, client, 1 << 20)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


class Relay:
    """Stands before a server of ours, and can break a connection just as a reply comes."""

    def __init__(self, address):
        self.lose_reply = threading.Event()
        self._server = address.split(":")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._server)
                for ends in (client, server, False), (server, client, True):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, replies):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if replies and self.lose_reply.is_set() and _has_message(data):
                    self.lose_reply.clear()
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def _has_message(frames):
    """Whether there is an HTTP/2 DATA frame. Small frames come whole over loopback."""
    while len(frames) > 3 and frames[3]:
        frames = frames[9 + int.from_bytes(frames[:3]) :]
    return len(frames) > 3
