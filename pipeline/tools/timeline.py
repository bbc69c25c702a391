"""What each worker did when, while the pipeline was full."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stageline.common.arrays import Inputs
from stageline.common.stream import Answer
from stageline.pipeline.runtime.calls import EngineStream
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request, Run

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

    @property
    def title(self) -> str:
        first, last = self.requests[0], self.requests[-1]
        return f"request {first}" if first == last else f"requests {first}-{last}"


class RunLog:
    """A record of the first `MAX_RUNS` runs of the requests that it streams."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.runs: list[Run] = []

    def stream(self, source: Iterable[Inputs], max_in_flight: int) -> Iterator[Answer]:
        stream = _WatchedStream(self._engine, source, lambda inputs: inputs, max_in_flight)
        stream.runs = self.runs
        return stream.answers(return_errors=False)


class _WatchedStream(EngineStream[Inputs]):
    """A stream that adds its requests' runs to `runs`."""

    runs: list[Run]

    def _on_accept(self, request: Request) -> None:
        request.on_run = self._keep
        super()._on_accept(request)

    def _keep(self, run: Run) -> None:
        if len(self.runs) < MAX_RUNS:
            self.runs.append(run)


def lay_out(runs: Sequence[Run]) -> list[Slice]:
    """In the order of `runs`, which is that of their reports. A worker's slices never overlap.

    A remote run is dated by the arrival of its reply, so one that follows a late reply would seem
    to begin before that one ends.
    """
    origin = min(run.report.started for run in runs)
    free_at: dict[tuple[int, int], float] = {}
    batches: dict[tuple[int, int], int] = {}
    slices = []
    for stage, replica, (_, mode, started, compute, copy, *_), first, last, piece in runs:
        start = max(started - origin, free_at.get((stage, replica), 0))
        end = free_at[stage, replica] = max(start, started - origin + compute + copy)
        batch, requests = batches.setdefault((first, piece), len(batches)), range(first, last + 1)
        slices.append(Slice(stage, replica, start, end, compute, copy, mode, batch, requests))
    return slices
