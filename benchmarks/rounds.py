"""Compares contenders in interleaved rounds, since a shared machine's speed drifts."""

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Figure = TypeVar("Figure")


def interleave(
    contenders: Mapping[str, Callable[[], Figure]], rounds: int
) -> dict[str, list[Figure]]:
    """Each contender's figure in each round. They take turns at going first."""
    names = list(contenders)
    figures: dict[str, list[Figure]] = {name: [] for name in names}
    progress = Console(stderr=True)  # drawn between rounds only, so that it takes no time in one
    for turn in track(range(rounds), "Rounds", auto_refresh=False, console=progress):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            figures[name].append(contenders[name]())
    return figures


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median and the range of the ratios within rounds."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def use_two_cores() -> None:
    """For this process and all that it starts, so that figures from larger machines compare."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise SystemExit("this benchmark needs two cores")
    os.sched_setaffinity(0, cores)
