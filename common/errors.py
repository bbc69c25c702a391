"""The errors that callers see, the same in one program and over gRPC."""

from collections.abc import Iterable
from difflib import get_close_matches


class StagelineError(Exception):
    """The base of every error that Stageline raises, other than a plain `TimeoutError`."""

    id = 0  # of the accepted request that this is the answer to, if any


class ConfigError(StagelineError, ValueError):
    """The configuration, a model or a device is not usable as given."""


class Unavailable(ConfigError):
    """Something that the configuration names cannot be had now, but a later try may succeed."""


class InputError(StagelineError, ValueError):
    """An input is missing or unknown, or has the wrong type or shape."""


class PipelineFull(StagelineError, TimeoutError):
    """There was no room in time. The request was not accepted."""


class StageError(StagelineError):
    """Request `id` failed in `stage`."""

    def __init__(self, message: str, id: int = 0, stage: str = "") -> None:
        super().__init__(message)
        self.id = id
        self.stage = stage


class PipelineStopped(StagelineError):
    """The pipeline takes no more work, or its server cannot be reached."""


class NothingPending(StagelineError):
    """`get_output` has nothing to wait for."""

    def __init__(self, message: str = "no result is pending; call run() first") -> None:
        super().__init__(message)


class NoSession(StagelineError):
    """The server does not know the client's session."""


class NotAllowed(StagelineError):
    """The server's configuration forbids the call."""


class NotAuthenticated(StagelineError):
    """The call did not have the server's token."""


def suggest(given: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known ones, else the first few."""
    names = list(known)
    if near := get_close_matches(given, names):
        return f"did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "there are none"
    return f"choose from {', '.join(map(repr, names[:12]))}{', ...' if names[12:] else ''}"


def extra(name: str) -> str:
    """The end of a message that says what to install."""
    return f"Stageline's `{name}` extra, with `pip install '.[{name}]'` in its clone"
