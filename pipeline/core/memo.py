"""The slow steps of a start, above all those that take ONNX, kept on disk with their files.

An entry's name is the digest of its key, of the bytes of the files that it was made from, and of
the code that made it. So it is never outdated, only unused, and the least recently used give way.

An entry is one ZIP file. It appears whole, and stays whole for whoever has opened it, so there
are no locks. Its files are copied out, and checked on the way: nothing that runs depends on it.
"""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from stageline.pipeline.core import cache
from stageline.pipeline.core.fingerprint import SourceFile, code_digest, in_parallel
from stageline.pipeline.core.plain import from_plain, to_plain

KIND = "stages"
MAX_BYTES, MAX_ENTRIES = 10 << 30, 1000

_RECORD = "record.json"
_COPY = 256 << 10

Value = TypeVar("Value")

log = logging.getLogger(__name__)

try:
    _CODE = code_digest()  # now, while the files are those that this process runs
except OSError:
    _CODE = ""


def remember(
    key: object,
    make: Callable[[], Value],
    sources: Sequence[SourceFile] = (),
    folder: Path | None = None,
) -> Value:
    """What `make` returns, and the files that it leaves in `folder`, which it is to create.

    `key` and `sources` have to hold all that these depend on. What JSON lacks in the key counts by
    its `repr`, and an array by its values. Whatever is wrong with the cache only costs time.
    """
    if not (entry := _entry(key, sources)):
        return make()
    try:
        return cast(Value, _recall(entry, folder))
    except Exception as error:  # damage can make `zipfile` raise nearly anything
        if not isinstance(error, FileNotFoundError):
            log.info("cannot use %s: %s", entry, error)
    value = make()
    try:
        if all(each.unchanged for each in sources) and code_digest() == _CODE:
            _store(entry, value, sorted(folder.iterdir()) if folder else [])
    except OSError as error:
        log.info("cannot keep anything in %s: %s", entry.parent, error)
    return value


def _entry(key: object, sources: Sequence[SourceFile]) -> Path | None:
    if not _CODE or sum(each.size for each in sources) > MAX_BYTES:
        return None
    try:
        text = json.dumps([_CODE, key, [each.digest for each in sources]], default=_describe)
        return cache.folder(KIND) / hashlib.sha256(text.encode()).hexdigest()
    except (OSError, RuntimeError):  # the latter is for want of threads, or of a home folder
        return None


def _describe(value: object) -> object:
    if not isinstance(value, np.ndarray):
        return repr(value)
    if value.dtype.hasobject:
        return value.shape, value.tolist()
    return value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).hexdigest()


def _recall(entry: Path, folder: Path | None) -> Any:
    with entry.open("rb") as file, zipfile.ZipFile(file) as archive:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        name, files, plain = json.loads(archive.read(_RECORD))
        if name != entry.name:
            raise ValueError("it is another entry")
        value = from_plain(plain)
        if folder:
            _extract(archive, files, folder)
    with suppress(OSError):
        os.utime(entry)
    return value


def _extract(archive: zipfile.ZipFile, names: Sequence[str], folder: Path) -> None:
    """All of them or none. `zipfile` compares a member's checksum when it reaches the end."""

    def copy(name: str) -> None:
        with archive.open(name) as member, (folder / Path(name).name).open("xb") as file:
            shutil.copyfileobj(member, file, _COPY)

    folder.mkdir()
    try:
        in_parallel(copy, names)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _store(entry: Path, value: object, files: Sequence[Path]) -> None:
    record = json.dumps([entry.name, [file.name for file in files], to_plain(value)])
    size = len(record) + sum(file.stat().st_size for file in files)
    entry.parent.mkdir(0o700, parents=True, exist_ok=True)
    if size > (room := min(MAX_BYTES, shutil.disk_usage(entry.parent).free // 2)):
        raise OSError(f"{size:,} bytes are too many, with room for {room:,}")
    _trim(entry.parent, MAX_BYTES - size)  # first, since this process may not live to do it after
    fd, partial = tempfile.mkstemp(dir=entry.parent)  # only its owner can read it
    try:
        with os.fdopen(fd, "wb") as target, zipfile.ZipFile(target, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_RECORD), record)
            for file in files:
                member = archive.open(zipfile.ZipInfo(file.name), "w", force_zip64=True)
                with member, file.open("rb") as source:
                    shutil.copyfileobj(source, member, _COPY)
        Path(partial).replace(entry)
    finally:
        Path(partial).unlink(missing_ok=True)
    _trim(entry.parent, MAX_BYTES)


def _trim(root: Path, limit: float) -> None:
    """What a killed process left half written ages and goes like any entry."""
    found = []
    for path in root.iterdir():
        with suppress(FileNotFoundError):
            found.append((path.lstat(), path))
    total = 0
    for count, (status, path) in enumerate(sorted(found, key=lambda each: -each[0].st_mtime_ns)):
        total += status.st_size
        if total > limit or count >= MAX_ENTRIES:
            with suppress(OSError):
                path.unlink()
