"""The commands, as real processes."""

import http.client
import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from stageline.client import Client
from stageline.proto import pipeline_pb2 as pb

COMMAND = [sys.executable, "-m", "stageline.cli"]
ANY_PORT = {"listen": "127.0.0.1:0", "metrics": "127.0.0.1:0"}
HTTP = {"http": "127.0.0.1:0"}


def write_config(folder, config):
    path = folder / "pipeline.yaml"
    path.write_text(yaml.safe_dump(config | {"server": ANY_PORT | config.get("server", {})}))
    return path


def stageline(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def build(config, bundle, *flags):
    done = stageline("build", config, "-o", bundle, *flags)
    assert done.returncode == 0, done.stderr
    return bundle


def with_limit(module, name, value):
    """The command, with a limit that a test can reach."""
    patch = f"import stageline.server.{module} as module; module.{name} = {value}"
    return [sys.executable, "-c", f"{patch}; from stageline.cli.main import main; main()"]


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


def check_tracebacks(log):
    """Only a failed request's record may have one, with those of the errors that led to it."""
    for record in re.split(r'^(?=\d{4}-\d\d-\d\d |\{"time")', log, flags=re.MULTILINE):
        failed = "request failed" in record.partition("\n")[0]
        allowed = 1 + record.count("above exception") if failed else 0
        assert record.count("Traceback") <= allowed, log


class Server:
    """A real `stageline serve` process, of one configuration or a list of them."""

    def __init__(self, folder, config, command=COMMAND):
        self.log = folder / "server.log"
        first, *others = config if isinstance(config, list) else [config]
        paths = [write_config(folder, first), *(folder / f"{i}.yaml" for i in range(len(others)))]
        for path, other in zip(paths[1:], others, strict=True):
            path.write_text(yaml.safe_dump(other))
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *paths],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._clients = []

    def ready(self):
        line = self.process.stdout.readline()
        match = re.fullmatch(
            r"ready grpc=(\S+) metrics=(http://\S+/metrics)(?: http=(\S+))?\n", line
        )
        assert match, self.log.read_text()
        self.address, self.metrics_url, self.url = match.groups()
        return self

    def client(self, **credentials):
        self._clients.append(Client(self.address, **credentials))
        return self._clients[-1]

    def http(self, path, body=None, headers=()):
        """The status and the JSON. With a body, it is a POST."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET" if data is None else "POST", path, data, dict(headers))
            response = connection.getresponse()
            return response.status, json.load(response)

    def metrics(self):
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
        check_tracebacks(self.log.read_text())


class WorkerServer:
    """A real `stageline worker` process."""

    def __init__(self, folder, *flags, command=COMMAND):
        self._token = folder / "token"
        self._token.write_text("secret")
        arguments = "worker", "--listen", "127.0.0.1:0", "--token-file", self._token, *flags
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *arguments], stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        (self.address,) = re.fullmatch(
            r"ready grpc=(\S+)\n", self.process.stdout.readline()
        ).groups()

    def hosting(self, config, stage, address=None):
        stages = [dict(each) for each in config["stages"]]
        stages[stage]["host"] = address or self.address
        return config | {"stages": stages, "workers": {"token_file": str(self._token)}}

    def close(self):
        with self.process, self._log:
            self.process.terminate()
            self.process.wait(30)
            self._log.seek(0)
            check_tracebacks(self._log.read())


class Relay:
    """A TCP proxy before a server of ours, which can stall, or break just as a reply comes."""

    def __init__(self, address, bytes_per_second=math.inf, peer=None):
        """`peer` is the pid of one client, which is counted and can be barred on its own."""
        self.sent = 0  # bytes towards the server
        self._speed = bytes_per_second
        self.sent_by_peer, self._peer, self._peers_own, self._barred = 0, peer, [], False
        self._peers_turn = threading.Lock()
        self.lose_reply = threading.Event()
        self.stall_after = math.inf  # bytes of replies, until `flowing` is set
        self.flowing = threading.Event()
        self._server = address.split(":")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @contextmanager
    def barring(self):
        """Break the peer's connections, and refuse it new ones."""
        self._barred = True
        for client in self._peers_own:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        yield
        self._barred = False

    @contextmanager
    def stalling(self):
        """Hold up what the peer sends."""
        with self._peers_turn:
            yield

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                self._peers_own += [client] * (peers := _comes_from(self._peer, client))
                try:
                    if peers and self._barred:
                        raise ConnectionRefusedError
                    server = socket.create_connection(self._server)
                except ConnectionError:
                    client.close()
                    continue
                for ends in (client, server, False), (server, client, True):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, replies):
        with source, suppress(OSError), ExitStack() as stack:
            stack.callback(target.shutdown, socket.SHUT_RDWR)
            while data := source.recv(1 << 16):
                if replies and self.lose_reply.is_set() and _has_message(data):
                    self.lose_reply.clear()
                    break
                self.sent += len(data) * (not replies)
                if source in self._peers_own:
                    with self._peers_turn:
                        self.sent_by_peer += len(data)
                time.sleep(len(data) / self._speed)
                self.stall_after -= len(data) * replies
                if replies and self.stall_after < 0:
                    self.flowing.wait()
                target.sendall(data)


def _comes_from(pid, connection):
    with suppress(OSError):
        ends = [
            f"0100007F:{end()[1]:04X}" for end in (connection.getpeername, connection.getsockname)
        ]
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        names = tuple(f"socket:[{row[9]}]" for row in rows if row[1:3] == ends)
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # it has been closed since
                if str(fd.readlink()) in names:
                    return True
    return False


def _has_message(frames):
    """Whether there is an HTTP/2 DATA frame. Small frames come whole over loopback."""
    while len(frames) > 3 and frames[3]:
        frames = frames[9 + int.from_bytes(frames[:3]) :]
    return len(frames) > 3
