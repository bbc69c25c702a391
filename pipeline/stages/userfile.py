"""Python files that a configuration names. They run only in workers and in the lab."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from stageline.proto.errors import ConfigError


@cache
def import_file(path: str) -> ModuleType:
    """Like a script, the file can import its neighbours."""
    spec = importlib.util.spec_from_file_location(f"stage_{Path(path).stem}", path)
    if not Path(path).is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"there is no Python file {path}")
    sys.path.insert(0, str(Path(path).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with user_code(path):
        spec.loader.exec_module(module)
    return module


@contextmanager
def user_code(path: str) -> Iterator[None]:
    """Report an exception with its type and its line in the user's file."""
    try:
        yield
    except BaseException as error:  # not even sys.exit() may end the worker
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" ({Path(path).name}:{f.lineno})" for f in frames if f.filename == path]
        raise RuntimeError(
            f"{type(error).__name__}: {error!s:.1000}{''.join(lines[-1:])}"
        ) from error
