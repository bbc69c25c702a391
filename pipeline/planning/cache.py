"""Measurements, kept on disk for the next start."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import platformdirs

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_REVISION = 1  # raise it when a change to kernels or to measuring outdates what is stored

Record = TypeVar("Record", bound="DataclassInstance")

log = logging.getLogger(__name__)


def folder() -> Path:
    return platformdirs.user_cache_path("stageline") / "measurements"


def cached(kind: type[Record], key: object, measure: Callable[[], Record]) -> Record:
    """`key` has to hold everything that the result depends on, in a form with a stable repr."""
    name = hashlib.sha256(repr((_REVISION, kind.__name__, key)).encode()).hexdigest()
    path = folder() / f"{name}.json"
    with suppress(OSError, ValueError, TypeError):  # absent or damaged: measure again
        return kind(**json.loads(path.read_bytes()))
    record = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(asdict(record), file)
        Path(file.name).replace(path)
    except OSError as error:
        log.warning("cannot keep measurements in %s: %s", path.parent, error.strerror)
    return record
