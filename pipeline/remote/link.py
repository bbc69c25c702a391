"""How the way to another machine ends."""

from stageline.common.errors import ConfigError
from stageline.pipeline.core.ort import explain
from stageline.pipeline.worker.protocol import Report


class Broken(OSError):
    """The error for a link, or a worker at its end, that is gone for good."""


def as_death(error: Exception) -> Report:
    """Of a worker that cannot be reached. Unless a setting is at fault, that may pass."""
    away = isinstance(error, OSError) and type(error.__cause__) is not ConfigError
    return Report(0, "unavailable" if away else "failed", error=explain(error))
