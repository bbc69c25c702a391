"""What is slow to make, kept on disk for the next start: measurements, tunings, compiled kernels.

An entry starts with the digest of its content. One that is damaged counts as absent.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import platformdirs

from stageline.pipeline.core.atomic import replacing

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_REVISION = 2  # raise it when a change to kernels or to measuring outdates what is stored
_DIGEST_BYTES = 32

Record = TypeVar("Record", bound="DataclassInstance")

log = logging.getLogger(__name__)

home: Path | None = None  # in place of the user's cache folder
bundled: Path | None = None  # is looked in first, and never written


def folder(shelf: str) -> Path:
    return (home or platformdirs.user_cache_path("stageline")) / shelf


def read(shelf: str, key: object) -> bytes | None:
    """`key` has to hold everything that the entry depends on, in a form with a stable repr."""
    own = _path(shelf, key)
    for path in [bundled / shelf / own.name, own] if bundled else [own]:
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return content
    return None


def write(shelf: str, key: object, content: bytes) -> None:
    path = _path(shelf, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(hashlib.sha256(content).digest() + content)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


def cached(kind: type[Record], key: object, measure: Callable[[], Record]) -> Record:
    if stored := read("measurements", (kind.__name__, key)):
        return kind(**json.loads(stored))
    keep(key, record := measure())
    return record


def keep(key: object, record: "DataclassInstance") -> None:
    """Replace what `cached` has for this key."""
    write("measurements", (type(record).__name__, key), json.dumps(asdict(record)).encode())


def _path(shelf: str, key: object) -> Path:
    return folder(shelf) / hashlib.sha256(repr((_REVISION, key)).encode()).hexdigest()


@cache
def _warn_once(where: Path, why: str) -> None:
    log.warning("cannot keep anything in %s: %s", where, why)
