"""Python files that a configuration names. They never run in the front process."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

from stageline.common.errors import ConfigError, InputError

_pinned: dict[str, bytes] = {}


def pin(path: str, script: bytes) -> None:
    """Have the file imported as it was, since a later edit is meant for a later version."""
    _pinned[path] = script


class _SourceLoader(SourceFileLoader):
    """A loader that always compiles the source.

    Python's own would run old bytecode after an edit within a second that keeps the file's size.
    """

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(_pinned.get(self.path) or self.get_data(self.path), self.path)


@cache
def import_file(path: str) -> ModuleType:
    """Like a script, the file is compiled anew and can import its neighbours."""
    name = f"stage_{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, path))
    if not (_pinned.get(path) or Path(path).is_file()) or spec is None or spec.loader is None:
        raise ConfigError(f"there is no Python file {path}")
    sys.path.insert(0, str(Path(path).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with user_code(path):
        spec.loader.exec_module(module)
    return module


@contextmanager
def user_code(path: str) -> Iterator[None]:
    """Report an exception with its type and its line in the user's file, but an InputError as one.

    A process that the code forks ends with the block. It must not go on as a second worker.
    """
    process = os.getpid()
    try:
        yield
    except BaseException as error:  # not even sys.exit() may end the worker
        if os.getpid() != process:
            _exit_as_python_would(error)
        if isinstance(error, InputError):
            raise InputError(f"{error!s:.1000}") from error
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" ({Path(path).name}:{f.lineno})" for f in frames if f.filename == path]
        raise RuntimeError(
            f"{type(error).__name__}: {error!s:.1000}{''.join(lines[-1:])}"
        ) from error
    if os.getpid() != process:
        _exit_as_python_would(SystemExit())


def _exit_as_python_would(error: BaseException) -> NoReturn:
    """The exit handlers are skipped, since they are the parent's."""
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(status & 0xFF)
