"""What each worker did when, while the pipeline was full."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Run

MAX_RUNS = 20_000


@dataclass(frozen=True)
class Slice:
    """One run, in seconds since the first one began."""

    stage: int
    replica: int
    start: float
    end: float
    compute: float
    copy: float
    mode: str
    batch: int  # counted from 0, and the same in every stage
    requests: range  # their ids: requests that are all alike are joined in their order
    with_others: bool = False  # it is a stage's own batch, which may hold more than those

    @property
    def title(self) -> str:
        first, last = self.requests[0], self.requests[-1]
        own = f"request {first}" if first == last else f"requests {first}-{last}"
        return f"batch with {own}" if self.with_others else own


@contextmanager
def recorded_runs(engine: Engine) -> Iterator[list[Run]]:
    """The first `MAX_RUNS` runs of the requests that are submitted in the block."""
    runs: list[Run] = []

    def keep(run: Run) -> None:
        if len(runs) < MAX_RUNS:
            runs.append(run)

    engine.on_run = keep
    try:
        yield runs
    finally:
        engine.on_run = None


def lay_out(runs: Sequence[Run], joining: Container[int] = ()) -> list[Slice]:
    """In the order of `runs`, which is that of their reports. A worker's slices never overlap.

    A remote run is dated by the arrival of its reply, so one that follows a late reply would seem
    to begin before that one ends. The stages in `joining` have batches of their own.
    """
    origin = min(run.report.started for run in runs)
    free_at: dict[tuple[int, int], float] = {}
    batches: dict[tuple[int, int, int], int] = {}
    steps = Counter[tuple[int, int, int]]()  # those of one answer share its id, and keep order
    slices = []
    for stage, replica, (_, mode, started, compute, copy, *_), first, last, piece in runs:
        start = max(started - origin, free_at.get((stage, replica), 0))
        end = free_at[stage, replica] = max(start, started - origin + compute + copy)
        steps[first, piece, stage] += 1
        batch = batches.setdefault((first, piece, steps[first, piece, stage]), len(batches))
        whose = range(first, last + 1), stage in joining
        slices.append(Slice(stage, replica, start, end, compute, copy, mode, batch, *whose))
    return slices
