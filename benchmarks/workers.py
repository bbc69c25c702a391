"""A `stageline worker` with default settings on each host of a `Network`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.network import Machine, Network


class Worker:
    def __init__(self, host: Machine, token: Path) -> None:
        self.host, self.address, self.token = host, f"{host.address}:7070", token
        self.log = token.with_name(f"{host.name}.log")
        self.start()

    def start(self) -> None:
        flags = "--listen", self.address, "--token-file", self.token
        command = self.host.command(sys.executable, "-m", "stageline.cli", "worker", *flags)
        own_disk = os.environ | {"XDG_CACHE_HOME": str(self.token.with_name(self.host.name))}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, env=own_disk
            )
        if not self.process.stdout.readline().startswith(b"ready"):
            raise SystemExit(f"no worker started on {self.host.name}:\n{self.log.read_text()}")

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def close(self) -> None:
        with self.process:
            self.process.terminate()


class Workers(list[Worker]):
    def hosting(self, config: dict, places: list[int | None] | None = None) -> dict:
        """With each stage on the worker of that number, or here. By default each has its own."""
        stages = [
            stage if place is None else stage | {"host": self[place].address}
            for stage, place in zip(config["stages"], places or range(len(self)), strict=True)
        ]
        return config | {"stages": stages, "workers": {"token_file": str(self[0].token)}}


@contextmanager
def workers(network: Network) -> Iterator[Workers]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (token := Path(folder, "token")).write_text(os.urandom(16).hex())
        yield Workers(stack.enter_context(closing(Worker(host, token))) for host in network.hosts)
