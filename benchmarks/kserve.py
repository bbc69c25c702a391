"""Calls through `tritonclient` against `Client.infer`, on one server with as many threads."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import rate, serving
from benchmarks.workloads import Workload, chain, resnet
from stageline.client import Client

THREADS, SECONDS = 16, 1.5


def compare(workload: Workload, stages: int, rounds: int) -> None:
    ((name, x),) = workload.request.items()
    config = {"name": "model", "model": workload.path, "devices": ["cpu"] * stages}
    with (
        serving(config) as address,
        Client(address) as ours,
        triton.InferenceServerClient(address) as theirs,
    ):
        right, (output,) = right_answer(workload), ours.infer(workload.request).keys()

        def native() -> np.ndarray:
            return ours.infer(workload.request)[0]

        def kserve() -> np.ndarray:
            tensor = triton.InferInput(name, x.shape, "FP32").set_data_from_numpy(x)
            return theirs.infer("model", [tensor]).as_numpy(output)

        calls = {"tritonclient": kserve, "native": native}
        contenders = {n: partial(rate, [c] * THREADS, right, SECONDS) for n, c in calls.items()}
        rates = interleave(contenders, rounds)
    medians = (f"{name} {statistics.median(each):,.0f}/s" for name, each in rates.items())
    print(f"{workload.name}:", *medians, ratio(*rates.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    rounds = parser.parse_args().rounds
    use_two_cores()
    with tempfile.TemporaryDirectory() as folder:
        for shape in (3, 3), (1, 3, 224, 224):
            compare(chain(shape, Path(folder)), 4, rounds)
        compare(resnet(18, Path(folder)), 2, rounds)


if __name__ == "__main__":
    main()
