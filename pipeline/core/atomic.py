"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path` if the block succeeds.

    As with a plain write, a link is followed and an old file's permissions are kept.
    """
    if path.exists() and not path.is_file():  # a rename would destroy a pipe or /dev/null
        yield path
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".stageline-{secrets.token_hex(8)}")
    partial.touch(0o600 if target.exists() else 0o666, exist_ok=False)
    try:
        yield partial
        if target.exists():
            with partial.open("rb") as file:  # or a power cut could lose both versions
                os.fsync(file.fileno())
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
