"""What is slow to make, kept on disk for the next start: measurements, tunings, compiled kernels.

A key is plain data, as JSON has it, so that no change of names in the code outdates an entry. An
entry starts with the digest of its content. One that is damaged counts as absent.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import platformdirs

from stageline.pipeline.core.atomic import replacing

_REVISION = 2  # raise it when a change to kernels or to measuring outdates what is stored
_DIGEST_BYTES = 32

Plain = TypeVar("Plain")

log = logging.getLogger(__name__)

home: Path | None = None  # in place of the user's cache folder
bundled: Path | None = None  # a bundle's entries, which are read first and never written


def folder(kind: str) -> Path:
    return (home or platformdirs.user_cache_path("stageline")) / kind


def read(kind: str, key: object) -> bytes | None:
    """`key` has to hold everything that the entry depends on."""
    own = _path(kind, key)
    for path in [bundled / kind / own.name, own] if bundled else [own]:
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return content
    return None


def write(kind: str, key: object, content: bytes) -> None:
    path = _path(kind, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(hashlib.sha256(content).digest() + content)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


def cached(key: object, measure: Callable[[], Plain]) -> Plain:
    """A measurement, which has to be plain data too. Its key starts with what is measured."""
    if stored := read("measurements", key):
        return cast(Plain, json.loads(stored))
    keep(key, value := measure())
    return value


def keep(key: object, value: object) -> None:
    """Replace what `cached` has for this key."""
    write("measurements", key, json.dumps(value).encode())


def _path(kind: str, key: object) -> Path:
    text = json.dumps([_REVISION, key], default=np.generic.item)
    return folder(kind) / hashlib.sha256(text.encode()).hexdigest()


@cache
def _warn_once(where: Path, why: str) -> None:
    log.warning("cannot keep anything in %s: %s", where, why)
