"""What an HTTP protocol is made of: routes, whose handlers get a call and give a reply.

A handler has a thread to itself, and blocks as a local caller does. It knows nothing of sockets.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple, Self

from stageline.common import errors
from stageline.common.waiting import Wait
from stageline.proto import json
from stageline.server.repository import Repository

JSON, BINARY = "application/json", "application/octet-stream"
JSON_LENGTH = "Inference-Header-Content-Length"  # in KServe: where the JSON ends and tensors begin

_MAX_ERROR_LENGTH = 1500  # characters

# A class comes before its base.
_STATUSES = (
    (errors.NotFound, HTTPStatus.NOT_FOUND),
    (errors.InputError, HTTPStatus.BAD_REQUEST),
    (errors.ConfigError, HTTPStatus.BAD_REQUEST),
    (errors.NotAuthenticated, HTTPStatus.UNAUTHORIZED),
    (errors.NotAllowed, HTTPStatus.FORBIDDEN),
    (errors.PipelineFull, HTTPStatus.SERVICE_UNAVAILABLE),
    (errors.PipelineStopped, HTTPStatus.SERVICE_UNAVAILABLE),
    (errors.SequenceExpired, HTTPStatus.SERVICE_UNAVAILABLE),
    (TimeoutError, HTTPStatus.GATEWAY_TIMEOUT),
)


class Refusal(errors.StagelineError):
    """An error of HTTP itself."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Call(NamedTuple):
    """A request that has been let in, and read."""

    repository: Repository
    name: str | None  # of the pipeline, if the path has one
    version: str
    headers: Mapping[str, str]
    body: bytes
    wait: Wait  # it ends when the caller hangs up, or at its timeout


@dataclass(frozen=True)
class Reply:
    """A whole body in parts, or `events` that are sent as they are made."""

    parts: Sequence[Any] = ()
    status: HTTPStatus = HTTPStatus.OK
    headers: Mapping[str, str] = field(default_factory=dict)
    content_type: str = JSON
    events: Generator[bytes, None, None] | None = None

    @classmethod
    def of(cls, document: object, status: HTTPStatus = HTTPStatus.OK) -> Self:
        return cls([json.write(document)], status)


def status_of(error: Exception) -> HTTPStatus:
    if isinstance(error, Refusal):
        return error.status
    known = (status for kind, status in _STATUSES if isinstance(error, kind))
    return next(known, HTTPStatus.INTERNAL_SERVER_ERROR)


def message_of(error: Exception) -> str:
    return str(error)[:_MAX_ERROR_LENGTH]


def plain_failure(error: Exception) -> Reply:
    return Reply.of({"error": message_of(error)}, status_of(error))


class Route(NamedTuple):
    """`path` may have `{name}` and `{version}`. `body` is the JSON schema of a request."""

    method: str
    path: str
    handler: Callable[[Call], Reply]
    summary: str
    body: Mapping[str, Any] | None = None
    is_health: bool = False  # it needs no token and no thread
