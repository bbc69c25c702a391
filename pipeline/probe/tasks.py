"""What a `ProbeProcess` is asked to do with devices and parts. These functions run in its process,
unless the device is on another machine.
"""

import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core import cache
from stageline.pipeline.core.ort import profile_kernels
from stageline.pipeline.core.plan import Part, Placement, UserOperator
from stageline.pipeline.remote.stage import RemoteStage
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import ArrayOutputs, Stage

Arrays = dict[str, Array]

_SECONDS = 0.4  # of timed runs, of which there are at least three


class Timing(NamedTuple):
    """The seconds of one run of a part."""

    kernels: list[tuple[str, float]]  # in running order, each under a name that has its node's
    compute: float  # of the whole part, replayed
    copy: float
    cpu: float  # time that the two took on all of this machine's cores together


def keep_cache_in(folder: Path) -> None:
    cache.home = folder


def list_operators(paths: Sequence[str]) -> tuple[UserOperator, ...]:
    from stageline.pipeline.stages import ops  # it brings ONNX in

    return ops.list_operators(paths)


def run(part: Part, placement: Placement, feeds: Mapping[str, Array]) -> tuple[Arrays, Arrays]:
    """The outputs of a run that replays, and of the one before it, which captures."""
    with closing(_load(part, placement)) as stage:
        first, second = (_run_once(stage, part, feeds)[0] for _ in range(2))
    return second, first


def time_part(
    part: Part, placement: Placement, feeds: Mapping[str, Array]
) -> tuple[Arrays, Timing]:
    with closing(_load(part, placement)) as stage:
        outputs, _ = _run_once(stage, part, feeds)
        runs: list[tuple[float, float]] = []
        started, cpu_started = time.monotonic(), time.process_time()
        while len(runs) < 3 or (len(runs) < 1000 and time.monotonic() < started + _SECONDS):
            runs.append(_run_once(stage, part, feeds)[1])
        busy = (time.process_time() - cpu_started) / (time.monotonic() - started)
        kernels = stage.time_nodes([feeds[name] for name in part.inputs])
    compute, copy = map(statistics.median, zip(*runs, strict=True))
    cpu = 0.0 if placement.device.site else busy * (compute + copy)
    return outputs, Timing(kernels, compute, copy, cpu)


def size_part(
    part: Part, placement: Placement, feeds: Mapping[str, Array]
) -> tuple[Arrays, list[tuple[str, float]]]:
    """The outputs, and the bytes that each node writes."""
    with closing(_load(part, placement)) as stage:
        kernels = profile_kernels(part.path, feeds, optimize=False)
        return _run_once(stage, part, feeds)[0], [(k.name, k.output_bytes) for k in kernels]


def _load(part: Part, placement: Placement) -> Stage:
    site = placement.device.site
    return RemoteStage(site, part, placement) if site else load_stage(part, placement)


def _run_once(
    stage: Stage, part: Part, feeds: Mapping[str, Array]
) -> tuple[Arrays, tuple[float, float]]:
    """The outputs, and the seconds of computing and of copying."""
    inputs, kept = [np.asarray(feeds[name], order="C") for name in part.inputs], ArrayOutputs()
    started = time.monotonic()
    copy = stage.run(inputs, kept).copy_seconds
    seconds = time.monotonic() - started - copy, copy
    if isinstance(stage, RemoteStage):
        seconds = stage.seconds
    return dict(zip(part.outputs, kept.arrays, strict=True)), seconds
