"""Measures what Stageline itself costs on this machine, with a model that costs nothing."""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from stageline.pipeline.core.cache import cached
from stageline.pipeline.core.cores import cpu_quota, usable_cores
from stageline.pipeline.partition.prediction import Overheads
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.planner.network import NO_WORK
from stageline.pipeline.stages import cpu
from stageline.pipeline.tools.load import latencies, stage_totals, throughput

_REQUEST = {"x": np.ones(1, np.float32)}
_BATCH = 32

log = logging.getLogger(__name__)


def count_cores() -> int:
    return max(1, int(min(len(usable_cores()), cpu_quota())))


def measure_overheads() -> Overheads:
    cores = count_cores()
    return Overheads(*cached(("overheads", cpu.probe(), cores), lambda: _measure(cores)))


def _measure(cores: int) -> Overheads:
    log.info("measuring the cost of a request")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(NO_WORK), path := Path(folder, "nothing.onnx"))
        config = {"model": path, "stages": [{"threads": 1}]}
        with Pipeline.from_config(config | {"batching": {"max_size": _BATCH}}) as pipeline:
            request, _ = _seconds_each(pipeline, _BATCH)
        with Pipeline.from_config(config) as pipeline:
            request_and_run, worker = _seconds_each(pipeline, 1)
            hop = float(statistics.median(latencies(pipeline, _REQUEST, 0.3)))
    return Overheads(cores, request, max(0, request_and_run - request), worker, hop)


def _seconds_each(pipeline: Pipeline, batch: int) -> tuple[float, float]:
    """For one request: the front process's CPU time, and the worker's."""
    started = time.process_time()
    throughput(pipeline, _REQUEST, 0.4, batch)
    front = time.process_time() - started
    totals = stage_totals(pipeline)
    count = totals["stage0", "count"]
    return front / count, totals["stage0", "compute"] / count
