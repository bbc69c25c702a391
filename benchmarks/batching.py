"""What batching gains for many gRPC clients, against what that batch size gains ONNX Runtime."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Request, minilm
from stageline.client import Client
from stageline.pipeline.ort import open_session

BATCH, CLIENTS, SECONDS = 8, 32, 2


@contextmanager
def serving(config: dict) -> Iterator[list[Client]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (file := Path(folder, "pipeline.yaml")).write_text(json.dumps(config))
        ports = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
        command = [sys.executable, "-m", "stageline.cli", "serve", file, *ports]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        address = server.stdout.readline().split()[1].removeprefix("grpc=")
        yield [stack.enter_context(Client(address)) for _ in range(CLIENTS)]


def rate(calls: list[Callable[[], np.ndarray]], right: np.ndarray) -> float:
    """Rows per second, with each call repeated in a thread of its own. Every reply is checked."""
    started, limit = time.monotonic(), 1e-4 * np.abs(right).max()

    def repeat(call: Callable[[], np.ndarray]) -> int:
        rows = 0
        while time.monotonic() < started + SECONDS:
            output = call()
            if not np.abs(output - right).max() <= limit:
                raise SystemExit("a result differs from the unsplit model's")
            rows += len(output)
        return rows

    with ThreadPoolExecutor(len(calls)) as threads:
        return sum(threads.map(repeat, calls)) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    use_two_cores()
    _, path, request = minilm(tokens=16)
    batch = {name: np.concatenate([array] * BATCH) for name, array in request.items()}
    session = open_session(str(path), threads=2)

    def plain(feeds: Request) -> np.ndarray:
        return session.run(None, feeds)[0]

    def served(client: Client) -> np.ndarray:
        return client.infer(request)[0]

    config = {"model": str(path), "shapes": {"input_ids": [1, 16]}}
    with serving(config) as off, serving(config | {"batching": {"max_size": BATCH}}) as on:
        calls = {
            "ONNX Runtime, batch 1": [partial(plain, request)],
            f"ONNX Runtime, batch {BATCH}": [partial(plain, batch)],
            "Stageline, batching off": [partial(served, client) for client in off],
            "Stageline, batching on": [partial(served, client) for client in on],
        }
        contenders = {name: partial(rate, each, plain(request)) for name, each in calls.items()}
        rates = interleave(contenders, options.rounds)

    for name, each in rates.items():
        print(f"{name:26}{statistics.median(each):6.0f} requests/s")
    one, many, without, batched = map(np.array, rates.values())
    print(f"Speed-up: ONNX Runtime {ratio(many, one)}, Stageline {ratio(batched, without)}")
    print(f"Stageline's as a share of ONNX Runtime's: {ratio(batched / without, many / one)}")


if __name__ == "__main__":
    main()
