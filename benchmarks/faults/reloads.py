"""Clients check every answer while a server is reloaded again and again, to two layouts in turn."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from stageline.client import Client, Result
from tests.support.models import write
from tests.support.observe import children, descriptors, resident_bytes
from tests.support.serving import Server, write_config

_SPAN = 10_000  # an answer is its request's number times this, plus its version's
_GROWTH = 1.05

Way = Callable[[Iterable[dict]], Iterable[Result]]


def reloads(folder: Path, count: int) -> dict[str, object]:
    over, gaps, seconds, usage = threading.Event(), list[float](), [], []

    def check(way: Way) -> list[int]:
        numbers = itertools.takewhile(lambda _: not over.is_set(), itertools.count())
        ids, latest, last = [], 0, time.monotonic()
        for i, result in enumerate(way({"x": [i * _SPAN]} for i in numbers)):
            number, version = divmod(result[0].item(), _SPAN)
            assert number == i and version >= latest, f"request {i} got {result[0]}"
            ids.append(result.id)
            gaps.append(-last + (last := time.monotonic()))
            latest = version
        return ids

    with closing(Server(folder, _version(folder, 0))) as server, ThreadPoolExecutor(8) as threads:
        admin, pid = server.ready().client(), server.process.pid
        ways = [
            *(partial(server.client().stream, max_in_flight=8) for _ in range(2)),
            *(partial(map, server.client().infer) for _ in range(2)),
            *(partial(_in_steps, server.client()) for _ in range(2)),
        ]
        checks = [threads.submit(check, way) for way in ways]
        try:
            for version in range(1, count + 1):
                write_config(folder, _version(folder, version))
                began = time.monotonic()
                admin.reload()
                seconds.append(time.monotonic() - began)
                assert admin.infer({"x": [0]})[0] == version
                if version % 2 == 0:
                    memory = sum(map(resident_bytes, [pid, *children(pid)]))
                    usage.append((memory >> 20, descriptors(pid)))
        finally:
            over.set()
        ids = [id for each in checks for id in each.result()]
    assert len(set(ids)) == len(ids), "a result came twice"
    (memory, files), (last_memory, last_files) = usage[len(usage) // 5], usage[-1]
    assert last_memory <= memory * _GROWTH and last_files <= files, f"it grew: {usage}"
    return {
        "Right, once and in order": len(ids),
        "Reloads": f"{count}, of {statistics.median(seconds):.2f} s each",
        "A client's longest wait for an answer": f"{max(gaps) * 1000:.0f} ms",
        "MiB, after a fifth and at the end": f"{memory}, {last_memory}",
        "Descriptors": f"{files}, {last_files}",
    }


def _version(folder: Path, number: int) -> dict:
    text = "g (int64[N] x) => (y) { a = Neg(x) b = Neg(a) y = Add(b, w) }"
    stages = [{"until": "a"}, {"until": "b"}, {}] if number % 2 else [{"until": "a"}, {}]
    return {"model": str(write(folder / "m.onnx", text, w=np.array(number))), "stages": stages}


def _in_steps(client: Client, requests: Iterable[dict]) -> Iterable[Result]:
    for request in requests:
        client.set_input("x", request["x"])
        client.run()
        yield client.get_output()
