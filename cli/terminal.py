"""What the commands show: reports on stdout, progress and warnings on stderr."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text

from stageline.common.errors import ConfigError

Value = TypeVar("Value")

# Without markup, a name such as "[bold]" in a model stays text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def parsed(flag: str, text: str, parse: Callable[[str], Value]) -> Value:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from error


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def table(*text: str, numbers: tuple[str, ...] = ()) -> Table:
    columns = [Column(name, overflow="fold") for name in text]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def counter() -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=err, transient=True, disable=not err.is_terminal)


@contextmanager
def working(on: str) -> Iterator[None]:
    """Show a spinner with the latest step that Stageline has logged, and print its warnings."""
    log = logging.getLogger("stageline")
    log.setLevel(logging.INFO)
    # It is redrawn seldom, since `bench` measures while it shows.
    with err.status(Text(on), refresh_per_second=4) as status:
        log.addHandler(handler := _StatusHandler(status))
        try:
            yield
        finally:
            log.removeHandler(handler)


class _StatusHandler(logging.Handler):
    """A log handler that prints warnings, and shows anything less beside the spinner."""

    def __init__(self, status: Status) -> None:
        super().__init__()
        self._status = status

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            err.print(record.getMessage(), style="yellow")
        else:
            self._status.update(Text(record.getMessage()))
