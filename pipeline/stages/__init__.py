"""The back ends. Each imports its vendor's library, so none is imported before it is chosen."""

import os
from importlib import import_module
from pathlib import Path
from typing import cast

from stageline.common.errors import ConfigError, extra
from stageline.pipeline.core import cache
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.stage import Backend, Found, Stage

# What to install, for each kind of device.
KINDS = {
    "cpu": "onnxruntime",
    "cuda": f"{extra('cuda13')}, or `cuda12` for a driver before 580 or a GPU before Turing",
    "opencl": extra("opencl"),
    "adreno": extra("opencl"),
}


def load_stage(part: Part, placement: Placement) -> Stage:
    """This takes the process over: it moves to the placement's cores, and opens its device."""
    if placement.cores:  # before any thread starts, so that all inherit it
        os.sched_setaffinity(0, placement.cores)
    cache.bundled = Path(part.cache) if part.cache else None
    if part.function:
        from stageline.pipeline.stages.python import PythonStage

        return PythonStage(part)
    return backend(placement.device.kind).load(part, placement)


def survey_here(kind: str) -> Found:
    """For a GPU, this loads its driver into the process."""
    try:
        return Found(backend(kind).probe())
    except ConfigError as error:
        return Found([], str(error))


def backend(kind: str) -> Backend:
    try:
        return cast(Backend, import_module(f"{__name__}.{kind}"))
    except ImportError as error:
        raise ConfigError(f"{str(error).strip().splitlines()[0]}; install {KINDS[kind]}") from error
