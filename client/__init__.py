"""Call a pipeline that `stageline serve` runs. Only the names in `__all__` are public."""

from stageline.client.aio import AsyncClient
from stageline.client.client import Client
from stageline.common.errors import (
    ConfigError,
    InputError,
    NothingPending,
    PipelineFull,
    PipelineStopped,
    StageError,
    StagelineError,
)
from stageline.common.result import Result

__all__ = [
    "AsyncClient",
    "Client",
    "ConfigError",
    "InputError",
    "NothingPending",
    "PipelineFull",
    "PipelineStopped",
    "Result",
    "StageError",
    "StagelineError",
]
