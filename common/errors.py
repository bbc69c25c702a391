"""The errors that callers see, the same in one program and over gRPC."""

from collections.abc import Iterable
from difflib import get_close_matches


class StagelineError(Exception):
    """The base of every error that Stageline raises, other than a plain `TimeoutError`."""

    id = 0  # of the accepted request that this is the answer to, if any
    index: int | None = None  # in a stream, the place of that request's item in the source


class ConfigError(StagelineError, ValueError):
    """A configuration, a model or a device that is not usable as given."""


class Unavailable(ConfigError):
    """Something that the configuration names and that cannot be had now, though later it may."""


class InputError(StagelineError, ValueError):
    """An input that is missing or unknown, or has the wrong type or shape."""


class NotFound(InputError):
    """A name that none of a server's pipelines has."""


class PipelineFull(StagelineError, TimeoutError):
    """A refusal: there was no room in time, and the request was not accepted."""


class StageError(StagelineError):
    """The failure of request `id` in `stage`."""

    def __init__(self, message: str, id: int = 0, stage: str = "") -> None:
        super().__init__(message)
        self.id = id
        self.stage = stage


class PipelineStopped(StagelineError):
    """A call to a pipeline that takes no more work, or whose server cannot be reached."""


class NothingPending(StagelineError):
    """A `get_output` that has nothing to wait for."""

    def __init__(self, message: str = "no result is pending; call run() first") -> None:
        super().__init__(message)


class SequenceExpired(StagelineError):
    """A call in a sequence whose state is gone."""


class NoSession(StagelineError):
    """A call in a session that the server does not know."""


class NotAllowed(StagelineError):
    """A call that the server's configuration forbids."""


class NotAuthenticated(StagelineError):
    """A call without the server's token."""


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
