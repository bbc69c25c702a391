"""What tells one version of a file, or of the installed code, from any other."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from stageline.common import errors

_LIBRARIES = "numpy", "onnx", "onnx_ir", "onnxruntime", "safetensors", "tokenizers"
_BLOCK, _READ = 8 << 20, 256 << 10
_MAX_THREADS = 16

Item = TypeVar("Item")
Value = TypeVar("Value")


class SourceFile:
    """A file that something is made from, as it is at this moment.

    It is known by its bytes, since a copy can bring any size and time along. Its status only tells
    whether it has been written to since.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = _status(path)
        self.size = self._status[0] if self._status else 0

    @property
    def unchanged(self) -> bool:
        return _status(self.path) == self._status

    @property
    def stamp(self) -> object:
        """Equal for a file that nobody has touched."""
        return self.path, self._status, self.unchanged

    @cached_property
    def digest(self) -> str:
        """Of the digests of its blocks, so that all cores can work on it. Raises OSError."""
        with self.path.open("rb") as file:
            blocks = in_parallel(partial(_hash_block, file.fileno()), range(0, self.size, _BLOCK))
        return hashlib.sha256(b"".join(blocks)).hexdigest()


def code_digest() -> str:
    """Of Stageline's source, which may be an edited checkout, and of its libraries' versions.

    Raises OSError, as for code in a ZIP file.
    """
    digest = hashlib.sha256(repr([*map(_installed, _LIBRARIES)]).encode())
    suffix = Path(__file__).suffix  # an install may have only bytecode
    for package in Path(errors.__file__).parent, Path(__file__).parents[1]:
        for folder, inner, names in os.walk(package, onerror=_raise):
            inner[:] = sorted({*inner} - {"__pycache__"})
            for name in sorted(name for name in names if name.endswith(suffix)):
                digest.update(name.encode() + Path(folder, name).read_bytes())
    return digest.hexdigest()


def in_parallel(work: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    threads = min(len(items), len(os.sched_getaffinity(0)), _MAX_THREADS)
    if threads < 2:
        return [*map(work, items)]
    with ThreadPoolExecutor(threads) as pool:
        return [*pool.map(work, items)]


def _raise(error: OSError) -> None:
    raise error


def _status(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _hash_block(fd: int, start: int) -> bytes:
    digest = hashlib.sha256()
    for offset in range(start, start + _BLOCK, _READ):
        digest.update(os.pread(fd, _READ, offset))
    return digest.digest()


def _installed(library: str) -> object:
    """Its version is in its metadata's name. A build from source has only its place and age."""
    spec = find_spec(library)
    if not (spec and spec.origin):
        return None
    main = Path(spec.origin)
    beside = os.listdir(main.parents[1])  # noqa: PTH208
    versions = sorted(name for name in beside if name.startswith(library) and "-" in name)
    return versions, spec.origin, main.stat().st_mtime_ns
