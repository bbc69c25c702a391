"""Measures what Stageline itself costs on this machine, with a model that costs nothing."""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from stageline.pipeline.analysis.load import latencies, stage_totals, throughput
from stageline.pipeline.partition.search import Host
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.planning.cache import cached
from stageline.pipeline.planning.cores import cpu_quota, usable_cores
from stageline.pipeline.stages import cpu

_NOTHING = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'

log = logging.getLogger(__name__)


def measure_host() -> Host:
    cores = max(1, int(min(len(usable_cores()), cpu_quota())))
    return cached(Host, (cpu.probe(), cores), lambda: _measure(cores))


def _measure(cores: int) -> Host:
    log.info("measuring the cost of a request")
    request = {"x": np.ones(1, np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_NOTHING), path := Path(folder, "nothing.onnx"))
        with Pipeline.from_config({"model": path, "stages": [{"threads": 1}]}) as pipeline:
            started = time.process_time()
            throughput(pipeline, request, 0.5)
            front = time.process_time() - started
            totals = stage_totals(pipeline)
            hop = statistics.median(latencies(pipeline, request, 0.3))
    count = totals["stage0", "count"]
    # The front process handles a request twice here: as a request, and as one run of a stage.
    return Host(cores, front / count / 2, totals["stage0", "compute"] / count, float(hop))
