"""What one would write by hand: a process for each stage, joined by `multiprocessing.Queue`."""

import multiprocessing
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.load import Done, Exchange
from benchmarks.peers.programs.stage import Stage


@contextmanager
def chained(specs: list[dict], x: np.ndarray) -> Iterator[Exchange]:
    spawn = multiprocessing.get_context("spawn")
    queues = [spawn.Queue() for _ in range(len(specs) + 1)]
    workers = [
        spawn.Process(target=_work, args=(spec, *queues[i : i + 2]), daemon=True)
        for i, spec in enumerate(specs)
    ]

    def exchange(arrivals: Iterator[float], in_flight: int, done: Done) -> None:
        due: deque[float] = deque()
        for each in arrivals:
            due.append(each)
            queues[0].put([x])
            if len(due) == in_flight:
                done(due.popleft(), queues[-1].get()[0])
        while due:
            done(due.popleft(), queues[-1].get()[0])

    for worker in workers:
        worker.start()
    try:
        yield exchange
    finally:
        for worker in workers:
            worker.terminate()


def _work(spec: dict, inbox: multiprocessing.Queue, outbox: multiprocessing.Queue) -> None:
    stage = Stage(spec)
    while True:
        outbox.put(stage.run(inbox.get()))
