"""A real `stageline serve` process."""

import re
import subprocess
import sys
import urllib.request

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
