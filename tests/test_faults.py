"""The fault run, in short. Its parts check every answer themselves."""

from benchmarks import workloads
from benchmarks.faults.kills import kills
from benchmarks.faults.malformed import malformed
from benchmarks.faults.overload import overload


def test_kills_and_pauses_lose_nothing(tmp_path):
    figures = kills(tmp_path, requests=10_000, clients=32, faults=8)
    assert figures["Restarts"] >= 5


def test_each_malformed_message_gets_an_error(tmp_path):
    assert sum(malformed(tmp_path, 1000).values()) == 1000


def test_an_overloaded_server_answers_or_refuses_every_call(tmp_path):
    workload = workloads.mlp(4, 1024, tmp_path)
    workload.request["x0"] = workload.request["x0"].repeat(100, axis=0)
    statuses = overload(tmp_path, workload, seconds=1, rounds=1)["Statuses"]
    assert 0 < statuses["OK"] < sum(statuses.values()) / 2
