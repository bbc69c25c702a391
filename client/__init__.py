"""Call a pipeline that `stageline serve` runs. Only the names in `__all__` are public."""

from stageline.client.aio import AsyncClient
from stageline.client.client import Client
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

__all__ = [
    "AsyncClient",
    "Client",
    "ConfigError",
    "InputError",
    "NothingPending",
    "PipelineFull",
    "PipelineStopped",
    "Result",
    "SequenceExpired",
    "StageError",
    "StagelineError",
    "Token",
]
