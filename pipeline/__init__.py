"""Run a pipeline inside your own program. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from stageline.common.errors import (
    ConfigError,
    InputError,
    NothingPending,
    PipelineFull,
    PipelineStopped,
    SequenceExpired,
    StageError,
    StagelineError,
)
from stageline.common.generation import Token
from stageline.common.result import Result

if TYPE_CHECKING:
    from stageline.pipeline.kernels.definition import elementwise
    from stageline.pipeline.pipeline import Pipeline

__all__ = [
    "ConfigError",
    "InputError",
    "NothingPending",
    "Pipeline",
    "PipelineFull",
    "PipelineStopped",
    "Result",
    "SequenceExpired",
    "StageError",
    "StagelineError",
    "Token",
    "elementwise",
]


def __getattr__(name: str) -> object:
    # Workers live in this package too, and should not pay for importing the front end.
    if name == "Pipeline":
        from stageline.pipeline.pipeline import Pipeline

        return Pipeline
    if name == "elementwise":
        from stageline.pipeline.kernels.definition import elementwise

        return elementwise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
