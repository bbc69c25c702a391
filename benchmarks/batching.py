"""What batching gains for many gRPC clients, against what that batch size gains ONNX Runtime."""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import rate, serving
from benchmarks.workloads import Request, minilm
from stageline.client import Client
from stageline.pipeline.core.ort import open_session

BATCH, CLIENTS, SECONDS = 8, 32, 2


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
    with ExitStack() as stack:
        off, on = (
            [stack.enter_context(Client(address)) for _ in range(CLIENTS)]
            for keys in ({}, {"batching": {"max_size": BATCH}})
            for address in [stack.enter_context(serving(config | keys))]
        )
        calls = {
            "ONNX Runtime, batch 1": [partial(plain, request)],
            f"ONNX Runtime, batch {BATCH}": [partial(plain, batch)],
            "Stageline, batching off": [partial(served, client) for client in off],
            "Stageline, batching on": [partial(served, client) for client in on],
        }
        right = plain(request)
        contenders = {name: partial(rate, each, right, SECONDS) for name, each in calls.items()}
        rates = {
            name: np.array(each) for name, each in interleave(contenders, options.rounds).items()
        }
    rates[f"ONNX Runtime, batch {BATCH}"] *= BATCH

    for name, each in rates.items():
        print(f"{name:26}{statistics.median(each):6.0f} requests/s")
    one, many, without, batched = rates.values()
    print(f"Speed-up: ONNX Runtime {ratio(many, one)}, Stageline {ratio(batched, without)}")
    print(f"Stageline's as a share of ONNX Runtime's: {ratio(batched / without, many / one)}")


if __name__ == "__main__":
    main()
