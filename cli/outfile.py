"""The files that commands write once their work is done."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from stageline.proto.errors import ConfigError


def check_outputs(by_flag: Mapping[str, Path | None], others: Iterable[Path | None]) -> None:
    """Refuse one that cannot be written, or would replace another file of the call."""
    taken = {os.path.realpath(path) for path in others if path}
    for flag, path in by_flag.items():
        if not path:
            continue
        if (real := os.path.realpath(path)) in taken:
            raise ConfigError(f"{flag} would overwrite {path}; give it a file of its own")
        taken.add(real)
        with _writing(path):
            existed = path.exists()
            path.open("a").close()
            if not existed:
                Path(real).unlink()


def write_output(path: Path, text: str) -> None:
    with _writing(path):
        path.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
