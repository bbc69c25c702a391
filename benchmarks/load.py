"""Loads anything that answers requests, in a closed loop or an open one, and checks each reply."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.served import checker

if TYPE_CHECKING:  # earlier commits, which `benchmarks.against` runs, lack these
    from benchmarks.workloads import Request
    from stageline.common.calls import Calls

Done = Callable[[float, np.ndarray], None]
# Sends a request for each time that it reads, with so many in flight at most, and tells `Done`
# that time and the output. It reads the next time only when it has room for another request.
Exchange = Callable[[Iterator[float], int, Done], None]

IN_FLIGHT, OPEN_LOOP_IN_FLIGHT = 16, 64


@dataclass(frozen=True)
class Load:
    exchange: Exchange
    right: np.ndarray
    tolerance: float = 1e-4

    def rate(self, seconds: float, in_flight: int = IN_FLIGHT) -> float:
        """From the first request to the last reply, so filling and draining count against it."""
        started = time.monotonic()
        return self.count(seconds, in_flight) / (time.monotonic() - started)

    def count(self, seconds: float, in_flight: int = IN_FLIGHT) -> int:
        return len(self._run(_whenever(seconds), in_flight))

    def latency(self, seconds: float) -> float:
        return statistics.median(self._run(_whenever(seconds), 1))

    def under(self, rate: float, seconds: float) -> list[float]:
        """Latencies with Poisson arrivals, each from when its request was due."""
        return self._run(_poisson(rate, seconds), OPEN_LOOP_IN_FLIGHT)

    def _run(self, arrivals: Iterator[float], in_flight: int) -> list[float]:
        latencies, check, sent = [], checker(self.right, self.tolerance), []

        def done(due: float, output: np.ndarray) -> None:
            latencies.append(time.monotonic() - due)
            check(output)

        self.exchange((sent.append(due) or due for due in arrivals), in_flight, done)
        if len(latencies) != len(sent):
            raise SystemExit(f"{len(sent)} requests got {len(latencies)} replies")
        return latencies


def streaming(calls: Calls, request: Request) -> Exchange:
    """Through a `Pipeline` or a `Client`."""

    def exchange(arrivals: Iterator[float], in_flight: int, done: Done) -> None:
        due: deque[float] = deque()
        requests = (due.append(each) or request for each in arrivals)
        for result in calls.stream(requests, max_in_flight=in_flight):
            done(due.popleft(), result[0])

    return exchange


def calling(calls: Calls, request: Request) -> Exchange:
    """By `infer`, so one at a time."""

    def exchange(arrivals: Iterator[float], _: int, done: Done) -> None:
        for due in arrivals:
            done(due, calls.infer(request)[0])

    return exchange


def _whenever(seconds: float) -> Iterator[float]:
    end = time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        yield now


def _poisson(rate: float, seconds: float) -> Iterator[float]:
    gaps = np.random.default_rng(0).exponential(1 / rate, round(rate * seconds))
    for due in (time.monotonic() + gaps.cumsum()).tolist():
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        yield due
