"""Two automatically cut CPU stages against plain ONNX Runtime, on the same two cores.

The limit is two whole copies of the model, each with one thread on a core of its own, running
free: no queues, no copies and no order to keep.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Request, minilm, resnet
from stageline.pipeline import Pipeline

_session = None  # in a baseline's process


def _load(path: str, cores: list[int]) -> None:
    global _session
    os.sched_setaffinity(0, cores)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(cores)
    _session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run_once(request: Request) -> np.ndarray:
    return _session.run(None, request)[0]


def _run_free(request: Request, seconds: float) -> float:
    count, started = 0, time.monotonic()
    while time.monotonic() < started + seconds:
        _run_once(request)
        count += 1
    return count / (time.monotonic() - started)


def _run_pipeline(pipeline: Pipeline, request: Request, seconds: float, right: np.ndarray) -> float:
    """Timed from the first request to the last result, so filling and draining count against it."""
    started = time.monotonic()

    def requests() -> Iterator[Request]:
        while time.monotonic() < started + seconds:
            yield request

    results = list(pipeline.stream(requests()))
    rate = len(results) / (time.monotonic() - started)
    worst = max(np.abs(result[0] - right).max() for result in results)
    if not worst <= 1e-4 * np.abs(right).max():
        raise SystemExit(f"a result differs from the unsplit model's by {worst}")
    return rate


def compare(path: Path, request: Request, rounds: int, seconds: float) -> dict[str, list[float]]:
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def plain(*cores: int) -> ProcessPoolExecutor:
            spawn = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(1, spawn, _load, (str(path), list(cores)))
            stack.enter_context(pool).submit(_run_free, request, 0.5).result()
            return pool

        def together(*pools: ProcessPoolExecutor) -> Callable[[], float]:
            def rate() -> float:
                runs = [pool.submit(_run_free, request, seconds) for pool in pools]
                return sum(run.result() for run in runs)

            return rate

        config = {"model": path, "devices": ["cpu", "cpu"], "sample": request}
        pipeline = stack.enter_context(Pipeline.from_config(config))
        threaded = plain(*cores)
        right = threaded.submit(_run_once, request).result()
        contenders = {
            "stages": lambda: _run_pipeline(pipeline, request, seconds, right),
            "copies": together(*map(plain, cores)),
            "threads": together(threaded),
        }
        return interleave(contenders, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=3, help="for each contender in a round")
    options = parser.parse_args()
    use_two_cores()
    table = Table("Model", "Two stages", "Two copies", "Two threads", "Of copies", "Of threads")
    with tempfile.TemporaryDirectory() as folder:
        for name, path, request in resnet(18, Path(folder)), minilm(tokens=128):
            rates = compare(path, request, options.rounds, options.seconds)
            medians = (f"{statistics.median(each):.1f}/s" for each in rates.values())
            ratios = (ratio(rates["stages"], rates[other]) for other in ("copies", "threads"))
            table.add_row(name, *medians, *ratios)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
