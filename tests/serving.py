"""A real `stageline serve` process."""

import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

import yaml

from stageline.client import Client

COMMAND = [sys.executable, "-m", "stageline.cli"]
ANY_PORT = {"listen": "127.0.0.1:0", "metrics": "127.0.0.1:0"}


def write_config(folder, config):
    path = folder / "pipeline.yaml"
    path.write_text(yaml.safe_dump(config | {"server": ANY_PORT | config.get("server", {})}))
    return path


def stageline(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


class Server:
    def __init__(self, folder, config):
        self.log = folder / "server.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", write_config(folder, config)],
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

    def client(self):
        self._clients.append(Client(self.address))
        return self._clients[-1]

    def scrape(self):
        with urllib.request.urlopen(self.metrics_url, timeout=10) as response:
            return response.read().decode()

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
