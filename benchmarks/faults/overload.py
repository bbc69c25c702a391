"""Requests with deadlines arrive at random, ten times as fast as the server can answer them."""

import os
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import grpc
import numpy as np

from benchmarks.rounds import interleave, ratio
from benchmarks.workloads import Workload
from stageline.pipeline.tools.load import throughput
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.writer import MessageWriter
from tests.support.observe import resident_bytes
from tests.support.serving import Server, serving

_BUFFERED = 128 << 20
_DEADLINE = 1.0


def overload(folder: Path, workload: Workload, seconds: float, rounds: int) -> dict[str, object]:
    """The model has one core. The other is for the front process, and for making the load."""
    np.savez(folder / "sample.npz", **workload.request)
    config = {"model": str(workload.path), "sample": "sample.npz"}
    config["stages"] = [{"cores": max(os.sched_getaffinity(0))}]
    config["server"] = {"max_buffered": _BUFFERED}
    message = MessageWriter.of(pb.InferRequest(), "inputs", workload.request.items()).join()
    chance = random.Random(0)
    outcomes, health, memory = Counter[str](), [], []

    def full() -> float:
        """As fast as it can go, with no deadline and nothing refused."""
        return throughput(client, workload.request, seconds / 2)

    def flooded(rate: float) -> float:
        """Right answers in time, per second, once the first deadlines have passed."""
        done, calls, over = [], [], threading.Event()
        watcher = threads.submit(watch, over)
        began = due = time.monotonic()
        try:
            while (due := due + chance.expovariate(rate)) < began + _DEADLINE + seconds:
                time.sleep(max(0, due - time.monotonic()))
                calls.append(infer.future(message, timeout=_DEADLINE))
                calls[-1].add_done_callback(
                    lambda call: call.exception() or done.append(time.monotonic())
                )
        finally:
            over.set()
        watcher.result()
        outcomes.update(call.code().name for call in calls)
        assert all(call.exception() or call.result().outputs == expected for call in calls)
        return sum(_DEADLINE < when - began <= _DEADLINE + seconds for when in done) / seconds

    def watch(over: threading.Event) -> None:
        while not over.wait(0.2):
            began = time.monotonic()
            assert serving(server.address)
            health.append(time.monotonic() - began)
            memory.append(resident_bytes(server.process.pid))

    with closing(Server(folder, config)) as server, ThreadPoolExecutor() as threads:
        client = server.ready().client()
        with grpc.insecure_channel(server.address) as channel:
            infer = channel.unary_unary("/stageline.v1.Pipeline/Infer", None, pb.Result.FromString)
            expected, offered = infer(message).outputs, 10 * max(full() for _ in range(3))
            before = resident_bytes(server.process.pid)
            rates = interleave({"flooded": partial(flooded, offered), "full": full}, rounds)
    assert outcomes.keys() <= {"OK", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"}
    return {
        "Peak per second": round(statistics.median(rates["full"]), 1),
        "Offered per second": round(offered),
        "Useful per second": round(statistics.median(rates["flooded"]), 1),
        "Of the peak": ratio(*rates.values()),
        "Statuses": dict(outcomes),
        "MiB that the front grew": (max(memory) - before) >> 20,
        "MiB of `max_buffered`": _BUFFERED >> 20,
        "Slowest health check": f"{max(health) * 1e3:.0f} ms",
    }
