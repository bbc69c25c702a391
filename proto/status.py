"""Errors as gRPC statuses, and back."""

from typing import NamedTuple

from grpc import StatusCode

from stageline.common import errors
from stageline.proto import pipeline_pb2 as pb

ERROR_KEY = "stageline-error-bin"
PIPELINE_KEY = "stageline-pipeline"  # its value is percent-encoded

# A failed call's message travels twice in its headers, which gRPC limits to 8 KiB in all.
_MAX_MESSAGE_BYTES = 1500


class _Kind(NamedTuple):
    """A kind of error, in Python, in the protocol and in gRPC."""

    error: type[Exception]
    number: pb.Error.Kind
    code: StatusCode


# A class comes before its base: NotFound is an InputError, and PipelineFull a TimeoutError.
_KINDS = (
    _Kind(errors.NotFound, pb.Error.NO_PIPELINE, StatusCode.NOT_FOUND),
    _Kind(errors.InputError, pb.Error.INPUT, StatusCode.INVALID_ARGUMENT),
    _Kind(errors.ConfigError, pb.Error.CONFIG, StatusCode.FAILED_PRECONDITION),
    _Kind(errors.PipelineFull, pb.Error.FULL, StatusCode.RESOURCE_EXHAUSTED),
    _Kind(errors.StageError, pb.Error.STAGE, StatusCode.INTERNAL),
    _Kind(errors.PipelineStopped, pb.Error.STOPPED, StatusCode.UNAVAILABLE),
    _Kind(errors.NothingPending, pb.Error.NOTHING_PENDING, StatusCode.FAILED_PRECONDITION),
    _Kind(TimeoutError, pb.Error.TIMEOUT, StatusCode.DEADLINE_EXCEEDED),
    _Kind(errors.NoSession, pb.Error.NO_SESSION, StatusCode.NOT_FOUND),
    _Kind(errors.SequenceExpired, pb.Error.SEQUENCE_EXPIRED, StatusCode.NOT_FOUND),
    _Kind(errors.NotAllowed, pb.Error.NOT_ALLOWED, StatusCode.PERMISSION_DENIED),
    _Kind(errors.NotAuthenticated, pb.Error.NOT_AUTHENTICATED, StatusCode.UNAUTHENTICATED),
)
REPORTED = tuple(kind.error for kind in _KINDS)


def _kind_of(error: Exception) -> _Kind:
    return next(kind for kind in _KINDS if isinstance(error, kind.error))


def status_code(error: Exception) -> StatusCode:
    return _kind_of(error).code


def write_error(error: Exception) -> pb.Error:
    text = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    message = pb.Error(kind=_kind_of(error).number, message=text, id=getattr(error, "id", 0))
    if isinstance(error, errors.StageError):
        message.stage = error.stage
    return message


def read_error(message: pb.Error) -> Exception:
    if message.kind == pb.Error.STAGE:
        return errors.StageError(message.message, message.id, message.stage)
    known = (kind.error for kind in _KINDS if kind.number == message.kind)
    error = next(known, errors.StagelineError)(message.message)
    if isinstance(error, errors.StagelineError):
        error.id = message.id
    return error
