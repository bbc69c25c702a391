"""Pipelines over two hosts, each with a job for its clients that checks every answer."""

import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.faults import decoder
from benchmarks.workloads import parse
from stageline.client import Client

_BRANCHES = """(int64[N] x) => (int64[N] y) <int64 two = {2}, int64 three = {3}, int64 five = {5}> {
    fork = Add(x, five)
    near = Mul(fork, two) far = Mul(fork, three) home = Mul(fork, five)
    both = Add(near, far) all = Add(both, home) y = Sub(all, x) }"""

# A state of one number comes back with each result. The other is large enough to need replays.
_STATES = """(int64[1] x, int64[1] small, int64[4096] large)
    => (int64[1] y, int64[1] next_small, int64[4096] next_large)
    <int64 three = {3}, int64 five = {5}, int64 prime = {1000003}> {
    a = Mul(small, three) b = Add(a, x) next_small = Mod(b, prime) passed = Add(next_small, x)
    c = Mul(large, five) d = Add(c, passed) next_large = Mod(d, prime)
    y = ReduceSum(next_large) }"""
_PRIME = 1000003


class Work(NamedTuple):
    config: dict
    places: list[int | None]  # each stage's host
    job: Callable[[Client, random.Random], list[int]]  # it gives the ids of its results or tokens
    numbered: bool = True  # whether those have to differ


def branches(folder: Path) -> Work:
    """The branches are on the fork's host, on the join's, and with the server."""
    onnx.save(parse(_BRANCHES), folder / "model.onnx")
    stages = [{"until": end} for end in ("fork", "near", "far", "home")] + [{}]
    stages[2]["replicas"] = 2

    def job(client: Client, chance: random.Random) -> list[int]:
        sizes = chance.choices([1, 50, 5000, 75_000], [10, 10, 2, 1], k=20)
        requests = [{"x": chance.getrandbits(40) + np.arange(size)} for size in sizes]
        results = [
            *(client.stream(requests) if chance.getrandbits(1) else map(client.infer, requests))
        ]
        for request, result in zip(requests, results, strict=True):
            assert np.array_equal(result[0], 9 * request["x"] + 50), "a wrong result"
        ids = [result.id for result in results]
        assert ids == sorted(ids), "out of order"
        return ids

    return Work({"model": "model.onnx", "stages": stages}, [0, 0, 1, None, 1], job)


def sequences(folder: Path) -> Work:
    """A step that is lost or doubled changes every later result."""
    onnx.save(parse(_STATES), folder / "model.onnx")
    config = {"model": "model.onnx", "stages": [{"until": "passed"}, {"replicas": 2}]}
    config["state"] = {"tensors": {"small": "next_small", "large": "next_large"}}

    def job(client: Client, chance: random.Random) -> list[int]:
        small, large, ids = 0, 0, []
        (length,) = chance.choices([1, 5, 20, 140], [10, 10, 10, 1])  # the last passes a snapshot
        with client.sequence() as sequence:
            for x in chance.choices(range(_PRIME), k=length):
                small = (3 * small + x) % _PRIME
                large = (5 * large + small + x) % _PRIME
                result = sequence.infer({"x": [x]})
                assert result["y"] == 4096 * large, f"a wrong result in step {len(ids)}"
                ids.append(result.id)
        return ids

    return Work(config, [0, 1], job)


def answers(folder: Path) -> Work:
    model = decoder.write_model(folder)
    questions = [*islice(decoder.questions(model), 200)]

    def job(client: Client, chance: random.Random) -> list[int]:
        return decoder.ask(client, chance.choice(questions))

    config = {"model": str(model), "generate": {}, "stages": decoder.STAGES}
    return Work(config, [0, 1, 1], job, numbered=False)
