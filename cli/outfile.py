"""The files that commands write once their work is done."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stageline.common.errors import ConfigError
from stageline.pipeline.core.atomic import replacing


def check_outputs(outputs: Iterable[tuple[str, Path | None]], read: Iterable[Path | None]) -> None:
    """Refuse an output that cannot be written, or would replace another or a file that is `read`.

    Each output comes with the argument that asks for it. Finding what is read can take a
    download, so `read` is iterated only if an output exists.
    """
    taken: dict[str, str] = {}
    existing: dict[object, tuple[str, Path]] = {}
    for argument, path in outputs:
        if not path:
            continue
        if (real := os.path.realpath(path)) in taken:
            raise ConfigError(f"{taken[real]} and {argument} would both give {path}; rename one")
        taken[real] = argument
        with writing(path):
            _check_writable(path)
        if inode := _inode(path):
            existing[inode] = argument, path
    for file in read if existing else ():
        if file and (inode := _inode(file)) in existing:
            argument, path = existing[inode]
            same = "" if path.absolute() == file.absolute() else f" as {file}"
            raise ConfigError(
                f"{argument} would overwrite {path}, which this command or its configuration "
                f"reads{same}; write somewhere else"
            )


def write_output(path: Path, text: str) -> None:
    with writing(path), replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if path.is_file() or not path.exists():
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()


def _inode(path: Path) -> tuple[int, int] | None:
    """What all the names of a file have in common, through symbolic and hard links."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
