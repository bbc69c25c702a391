"""A real server, and threads that call it."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

Call = Callable[[], np.ndarray]


@contextmanager
def serving(config: dict) -> Iterator[str]:
    """Gives its address."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (file := Path(folder, "pipeline.yaml")).write_text(json.dumps(config, default=str))
        ports = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
        command = [sys.executable, "-m", "stageline.cli", "serve", file, *ports]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        yield server.stdout.readline().split()[1].removeprefix("grpc=")


def checker(right: np.ndarray, tolerance: float = 1e-4) -> Callable[[np.ndarray], None]:
    """The same bytes are the usual case, and take the least time from what is measured."""
    exact, limit = right.tobytes(), tolerance * np.abs(right).max()

    def check(output: np.ndarray) -> None:
        same = output.shape == right.shape and exact.startswith(output.data)
        if not (same or np.abs(output - right).max() <= limit):
            raise SystemExit("a result differs from the unsplit model's")

    return check


def rate(calls: Sequence[Call], right: np.ndarray, seconds: float) -> float:
    """Calls per second, with each repeated in a thread of its own. Every reply is checked."""
    started, check = time.monotonic(), checker(right)

    def repeat(call: Call) -> int:
        count = 0
        while time.monotonic() < started + seconds:
            check(call())
            count += 1
        return count

    with ThreadPoolExecutor(len(calls)) as threads:
        return sum(threads.map(repeat, calls)) / (time.monotonic() - started)
