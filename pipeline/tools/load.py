"""Puts a pipeline under load, and reads from its metrics where the time went."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from stageline.common.arrays import Inputs
from stageline.common.calls import Calls
from stageline.common.sequence import SequenceCalls
from stageline.pipeline.stages.stage import PHASES

Stages = list[dict[str, Any]]
Totals = dict[tuple[str, str], float]  # by stage, and by phase, "count" or "batches"


def count_workers(pipeline: Calls) -> int:
    return sum(max(1, len(stage["pids"])) for stage in pipeline.describe()["stages"])


def enough_for(workers: int) -> int:
    """Requests or batches that keep every worker busy. More would only queue."""
    return 3 * workers + 1


def throughput(
    pipeline: Calls,
    request: Inputs,
    seconds: float,
    batch: int = 1,
    others: Sequence[Inputs] = (),
    workers: int = 0,
) -> float:
    """Requests per second, with the pipeline full: filling and draining it are not counted.

    It keeps so many `workers` busy, or else all.
    """
    workers = workers or count_workers(pipeline)
    window, wave = batch * enough_for(workers), batch * workers
    done: list[float] = []

    def requests() -> Iterator[Inputs]:
        turns = cycle([request, *others])
        yield from islice(turns, window)  # two whole waves are left to compare, however slow
        while len(done) <= wave or done[-1] < done[wave] + seconds:
            yield next(turns)

    for _ in pipeline.stream(requests(), max_in_flight=window):
        done.append(time.monotonic())
    # Results come in waves, a batch from each worker, so only whole waves give a true rate.
    waves = done[wave:-wave:wave]
    return wave * (len(waves) - 1) / (waves[-1] - waves[0])


def bottleneck(stages: Stages) -> str:
    return str(max(stages, key=lambda stage: stage["share"])["name"])


def latencies(caller: Calls | SequenceCalls, request: Inputs, seconds: float) -> list[float]:
    """With one request at a time."""
    ends = [time.monotonic()]
    while ends[-1] < ends[0] + seconds:
        caller.infer(request)
        ends.append(time.monotonic())
    return list(np.diff(ends))


def stage_totals(pipeline: Calls) -> Totals:
    totals: Totals = defaultdict(float)
    for family in text_string_to_metric_families(pipeline.metrics()):
        for name, labels, value, *_ in family.samples:
            if name == "stageline_stage_seconds_sum":
                totals[labels["stage"], labels["phase"]] += value
            elif name == "stageline_stage_seconds_count" and labels["phase"] == "compute":
                totals[labels["stage"], "count"] += value
            elif name == "stageline_batch_rows_count":
                totals[labels["stage"], "batches"] += value
    return totals


def stage_report(pipeline: Calls, before: Totals) -> Stages:
    """Each stage's mean seconds since `before`, and its share of the time for each result."""
    grown = {key: total - before[key] for key, total in stage_totals(pipeline).items()}
    rows: Stages = [
        {key: stage[key] for key in ("name", "device", "replay")}
        | {"replicas": max(1, len(stage["pids"]))}
        | {phase: grown[stage["name"], phase] / grown[stage["name"], "count"] for phase in PHASES}
        for stage in pipeline.describe()["stages"]
    ]
    busy = []
    for row in rows:  # each request of a batch is charged the time of the whole
        count = grown[row["name"], "count"]
        joined = max(1, count / (grown.get((row["name"], "batches")) or count))
        busy.append((row["compute"] + row["copy"]) / row["replicas"] / joined)
    return [row | {"share": own / sum(busy)} for row, own in zip(rows, busy, strict=True)]
