"""The back ends. Each imports its vendor's library, so none is imported before it is chosen."""

import os
from importlib import import_module
from pathlib import Path
from typing import cast

from stageline.common.errors import ConfigError
from stageline.pipeline.core import cache, ort
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.plan import Part, Placement, libraries_of
from stageline.pipeline.stages.stage import BackendModule, Found, Stage


def load_stage(part: Part, placement: Placement) -> Stage:
    """This takes the process over: it moves to the placement's cores, and opens its device."""
    if placement.cores:  # before any thread starts, so that all inherit it
        os.sched_setaffinity(0, placement.cores)
    cache.bundled = Path(part.cache) if part.cache else None
    ort.stage_libraries = libraries_of(part.ops)
    if not part.holding:
        return load_part(part, placement)
    from stageline.pipeline.stages.decoder import DecoderStage
    from stageline.pipeline.stages.stateful import StatefulStage

    return (DecoderStage if part.holding.decoder else StatefulStage)(part, placement)


def load_part(part: Part, placement: Placement) -> Stage:
    """The part's computation alone, with nothing kept between its runs."""
    if part.function:
        from stageline.pipeline.stages.python import PythonStage

        return PythonStage(part)
    if placement.provider:
        from stageline.pipeline.stages.provider import ProviderStage

        return ProviderStage(part, placement)
    return import_backend(placement.device.kind).load(part, placement)


def survey_here(kind: str) -> Found:
    """For a GPU, this loads its driver into the process."""
    try:
        return Found(import_backend(kind).probe())
    except ConfigError as error:
        return Found([], str(error))


def import_backend(kind: str) -> BackendModule:
    try:
        return cast(BackendModule, import_module(f"{__name__}.{kind}"))
    except ImportError as error:
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(f"{reason}; install {BACKENDS[kind].install}") from error
