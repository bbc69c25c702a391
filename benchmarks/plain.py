"""Plain ONNX Runtime, running free in processes of its own: no queues, no copies, no order."""

import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.workloads import Request, Workload

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_session = None  # in a copy's process


class Copies:
    """One whole model for each list of cores, with as many threads."""

    def __init__(self, workload: Workload, cores: Sequence[list[int]]) -> None:
        spawn, self._request = multiprocessing.get_context("spawn"), workload.request
        self._pools = [ProcessPoolExecutor(1, spawn, _load, (workload.path, own)) for own in cores]
        self.rate(0.5)

    def rate(self, seconds: float) -> float:
        runs = [pool.submit(_run_free, self._request, seconds) for pool in self._pools]
        return sum(run.result() for run in runs)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()


def each_core() -> list[list[int]]:
    return [[core] for core in sorted(os.sched_getaffinity(0))]


def right_answer(workload: Workload) -> np.ndarray:
    return onnxruntime.InferenceSession(workload.path).run(None, workload.request)[0]


def _load(path: str, cores: list[int]) -> None:
    global _session
    os.sched_setaffinity(0, cores)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(cores)
    _session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run_free(request: Request, seconds: float) -> float:
    count, started = 0, time.monotonic()
    while time.monotonic() < started + seconds:
        _session.run(None, request)
        count += 1
    return count / (time.monotonic() - started)
