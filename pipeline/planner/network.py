"""Measures the link to another machine, with all that it costs to use it."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx

from stageline.pipeline.core.cache import cached
from stageline.pipeline.core.plan import Device, Part, Placement, Site
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import ProbeProcess

_ECHO = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
_BYTES = 1 << 20

log = logging.getLogger(__name__)


def seconds_per_byte(site: Site) -> float:
    return cached(("link", site.address), lambda: _measure(site))


def _measure(site: Site) -> float:
    log.info("measuring the link to %s", site)
    with tempfile.TemporaryDirectory() as folder, ProbeProcess() as probe:
        onnx.save(onnx.parser.parse_model(_ECHO), path := Path(folder, "echo.onnx"))
        part, there = Part(str(path), ["x"], ["y"]), Placement(Device("cpu", site=site), [])
        _, timing = probe.run(tasks.time_part, part, there, {"x": np.ones(_BYTES // 4, "f")})
    return timing.copy / (2 * _BYTES)
