"""What the long-running commands write to stderr."""

import json
import logging
import sys
from datetime import UTC, datetime


class _JsonLines(logging.Formatter):
    """A log format with one JSON object a line."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname, "logger": record.name}
        return json.dumps(entry | {"message": super().format(record)})


def log_to_stderr(as_json: bool) -> None:
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if as_json else plain)
    logging.root.addHandler(handler)
    logging.getLogger("stageline").setLevel(logging.INFO)


def report(error: Exception) -> None:
    """The error that ends a command."""
    if any(isinstance(handler.formatter, _JsonLines) for handler in logging.root.handlers):
        logging.getLogger("stageline").error("%s", error)
    else:
        print(f"error: {error}", file=sys.stderr)
