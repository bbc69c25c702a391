"""Clients of every kind check every answer, while workers are killed and paused at random."""

import os
import random
import signal
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from rich.console import Console
from rich.progress import track

from benchmarks.workloads import parse
from stageline.client import Client, Result
from tests.support.observe import descriptors, eventually, metric, paused, pids, resident_bytes
from tests.support.serving import Server

_MODEL = """(int64[N] x) => (int64[N] y) <int64 three = {3}, int64 seven = {7}> {
    a = Mul(x, three) b = Add(a, seven) y = Add(b, x) }"""
_WORKERS = 4
_FAULTS = ["kill"] * 5 + ["kill all", "pause", "pause", "hang", "hang"]


def _input(number: int) -> np.ndarray:
    return 1000 * number + np.arange(1 + number % 50)


def _by_stream(client: Client, numbers: Iterator[int]) -> Iterator[tuple[int, Result]]:
    sent: deque[int] = deque()
    for result in client.stream({"x": _input(sent.append(n) or n)} for n in numbers):
        yield sent.popleft(), result
    assert not sent, "the stream ended early"


def _by_infer(client: Client, numbers: Iterator[int]) -> Iterator[tuple[int, Result]]:
    return ((number, client.infer({"x": _input(number)})) for number in numbers)


def _by_run(client: Client, numbers: Iterator[int]) -> Iterator[tuple[int, Result]]:
    sent: deque[int] = deque()
    for number in numbers:
        client.set_input("x", _input(number))
        client.run()
        sent.append(number)
        if len(sent) > 4:
            yield sent.popleft(), client.get_output()
    yield from ((number, client.get_output()) for number in sent)


def kills(folder: Path, requests: int, clients: int, faults: int) -> dict[str, object]:
    onnx.save(parse(_MODEL), folder / "model.onnx")
    stages = [{"until": "a"}, {"until": "b", "replicas": 2}, {}]
    config = {"model": "model.onnx", "stages": [stage | {"timeout": 2} for stage in stages]}
    numbers, ids = iter(range(requests)), np.zeros(requests, np.int64)

    def check(client: Client, turn: int) -> None:
        way, last = (_by_stream, _by_stream, _by_infer, _by_run)[turn % 4], 0
        for number, result in way(client, numbers):
            assert np.array_equal(result[0], 4 * _input(number) + 7), "a wrong result"
            assert result.id > last and not ids[number], "out of order, or doubled"
            ids[number] = last = result.id

    def reached(count: int, calls: list[Future[None]]) -> bool:
        time.sleep(0.05)
        return np.count_nonzero(ids) >= count or any(
            each.done() and each.result() for each in calls
        )

    chance, done, usage = random.Random(0), Counter[str](), []
    with ThreadPoolExecutor(clients) as threads, closing(Server(folder, config)) as server:
        admin, began = server.ready().client(), time.monotonic()
        calls = [threads.submit(check, server.client(), turn) for turn in range(clients)]
        for turn in track(range(1, faults + 1), "Faults", console=Console(stderr=True)):
            eventually(lambda turn=turn: reached(turn * requests // (faults + 1), calls), 300)
            eventually(lambda: len(pids(admin)) == _WORKERS)
            everyone = [server.process.pid, *pids(admin)]
            usage.append([sum(map(each, everyone)) for each in (resident_bytes, descriptors)])
            done[fault := chance.choice(_FAULTS)] += 1
            _inflict(fault, admin, chance, calls)
        for call in calls:
            call.result()
        seconds, text = time.monotonic() - began, admin.metrics()
    assert np.array_equal(np.sort(ids), np.arange(1, requests + 1)), "an answer is missing"
    assert metric(text, "requests_total") == metric(text, "requests_total", status="ok") == requests
    memory, files = np.array(usage[faults // 10 :]).T
    return {
        "Right, once and in order": requests,
        "Seconds": round(seconds),
        "Faults": dict(done),
        "Restarts": int(metric(text, "worker_restarts_total")),
        "MiB resident after the first tenth": f"{memory.min() >> 20}-{memory.max() >> 20}",
        "Descriptors after the first tenth": f"{files.min()}-{files.max()}",
    }


def _inflict(fault: str, admin: Client, chance: random.Random, calls: list[Future[None]]) -> None:
    """Returns once the server has noticed, or has had nothing to notice."""
    workers = pids(admin)
    victims = workers if fault == "kill all" else [chance.choice(workers)]

    def replaced() -> bool:
        time.sleep(0.05)
        return not set(victims) & set(pids(admin)) or all(call.done() for call in calls)

    if fault == "pause":
        with paused(*victims):
            time.sleep(chance.uniform(0.05, 1))
    elif fault == "hang":
        with paused(*victims):
            eventually(replaced)
    else:
        for victim in victims:
            os.kill(victim, signal.SIGKILL)
        eventually(replaced)
