"""A checksum on a file's last line, by which `plan` knows what it wrote and nobody has edited."""

import hashlib
from pathlib import Path

from stageline.cli.outfile import writing
from stageline.common.errors import ConfigError

YAML, HTML = "# {}\n", "<!-- {} -->\n"  # a line of comment

_MAX_CHARACTERS = 16 << 20  # more than `plan` writes


def stamped(text: str, comment: str) -> str:
    text = text.removesuffix("\n") + "\n"
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return text + comment.format(f"`stageline plan` may replace this file unless edited: {digest}")


def check_unedited(path: Path, comment: str) -> None:
    """Refuse a file that holds anything but stamped text."""
    if not path.is_file():
        return
    with writing(path), path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MAX_CHARACTERS)
    body = text.removesuffix("\n").rpartition("\n")[0]
    if text and text != stamped(f"{body}\n", comment):
        raise ConfigError(
            f"{path} was not written by `plan`, or has been edited since; "
            "choose another name, or replace it with --force"
        )
