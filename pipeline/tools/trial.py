"""Runs layouts for real, beside each other, and picks the winner."""

import logging
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stageline.common.errors import ConfigError
from stageline.pipeline.core.cores import usable_cores
from stageline.pipeline.core.plan import Host
from stageline.pipeline.graph.graph import name_of, reads, writes
from stageline.pipeline.graph.model import Model
from stageline.pipeline.partition.search import Goal, Layout, StageLayout
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.tools.layouts import Layouts
from stageline.pipeline.tools.load import latencies, throughput

_FAVOURITES = 3
_SECONDS = 0.4  # for each layout in a round
_MIN_ROUNDS, _MAX_ROUNDS, _HEAT_SECONDS = 3, 12, 22
_CLEAR_LEAD = 1.3  # a layout this far behind the leader after the fewest rounds runs no more
_HEAT_MEMORY = 2 << 30  # layouts are loaded together, to take turns, only up to this
_TIE = 1.02  # within this, the simpler layout wins

log = logging.getLogger(__name__)


@dataclass
class Entry:
    layout: Layout
    keys: dict[str, Any]  # of its configuration
    rounds: list[float] = field(default_factory=list)  # seconds, as the layout predicts them
    resident: int = 0  # bytes of host memory that its workers hold
    failure: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


class Trial:
    def __init__(
        self, model: Model, sample: Arrays, common: Mapping[str, Any], goal: Goal, layouts: Layouts
    ) -> None:
        """`common` has the keys that every layout's configuration shares."""
        self._model, self._sample, self._common, self._goal = model, sample, common, goal
        self._layouts = layouts

    def run(self) -> list[Entry]:
        """The winner comes first. If a batched favourite is refused, unbatched ones step in."""
        layouts = self._layouts
        entries = self._run_all(_field(layouts.best_first, layouts.plain))
        if any(entry.failure and entry.layout.setting.batch > 1 for entry in entries):
            unbatched = [layout for layout in layouts.best_first if layout.setting.batch == 1]
            failed = [entry for entry in entries if entry.failure][:1]
            entries = self._run_all(_field(unbatched, layouts.plain)) + failed
        finished = sorted((e for e in entries if not e.failure), key=lambda e: e.seconds)
        if not finished:
            raise ConfigError(entries[0].failure)
        tied = [entry for entry in finished if entry.seconds <= finished[0].seconds * _TIE]
        winner = min(tied, key=lambda entry: _complexity(entry.layout))
        finished.remove(winner)
        return [winner, *finished, *(entry for entry in entries if entry.failure)]

    def _run_all(self, layouts: Sequence[Layout]) -> list[Entry]:
        entries = [Entry(layout, {**self._common, **self._keys(layout)}) for layout in layouts]
        for heat in _heats(entries):
            with ExitStack() as stack:
                running = []
                for entry in heat:
                    log.info("starting layout %d of %d", entries.index(entry) + 1, len(entries))
                    try:
                        running.append(
                            (entry, stack.enter_context(Pipeline.from_config(entry.keys)))
                        )
                    except ConfigError as error:
                        entry.failure = str(error)
                        if entry.layout.setting.batch > 1:
                            return entries
                self._take_turns(running)
                for entry, pipeline in running:
                    entry.resident = resident_bytes(_local_pids(pipeline, entry.layout))
        return entries

    def _take_turns(self, running: Sequence[tuple[Entry, Pipeline]]) -> None:
        """A machine's speed drifts, so close layouts get many short turns."""
        deadline = time.monotonic() + _HEAT_SECONDS
        for turn in range(1, _MAX_ROUNDS + 1):
            log.info("running %d layouts: round %d", len(running), turn)
            for entry, pipeline in running:
                entry.rounds.append(self._time(pipeline, entry.layout))
            if turn >= _MIN_ROUNDS:
                limit = _CLEAR_LEAD * min((entry.seconds for entry, _ in running), default=0)
                running = [each for each in running if each[0].seconds < limit]
                if len(running) < 2 or time.monotonic() > deadline:
                    return

    def _time(self, pipeline: Pipeline, layout: Layout) -> float:
        if self._goal == "latency":
            return statistics.median(latencies(pipeline, self._sample, _SECONDS))
        return 1 / throughput(pipeline, self._sample, _SECONDS, layout.setting.batch)

    def _keys(self, layout: Layout) -> dict[str, Any]:
        keys: dict[str, Any] = {"stages": [self._stage(layout, seat) for seat in layout.seats]}
        for site in (seat.devices[0].site for seat in layout.seats):
            if isinstance(site, Host):
                files = {"token_file": site.token_file, "ca": site.ca}
                keys["workers"] = {key: str(path) for key, path in files.items() if path}
        if layout.setting.batch > 1:
            rows = len(next(iter(self._sample.values())))
            keys["batching"] = {"max_size": layout.setting.batch * rows}
        return keys

    def _stage(self, layout: Layout, seat: StageLayout) -> dict[str, Any]:
        devices = list(map(str, seat.devices))
        stage: dict[str, Any] = {"device": devices[0]}
        if len(devices) > 1:
            stage = (
                {"replicas": devices}
                if len(set(devices)) > 1
                else stage | {"replicas": len(devices)}
            )
        if seat is not layout.seats[-1]:
            nodes = self._model.graph.nodes[seat.nodes.start : seat.nodes.stop]
            read = {value for node in nodes for value in reads(node)}
            ends = [name_of(writes(node)[0]) for node in nodes if read.isdisjoint(writes(node))]
            stage["until"] = ends[0] if len(ends) == 1 else ends
        if (precision := self._layouts.precisions[seat.devices[0]]) != "fp32":
            stage["precision"] = precision
        if site := seat.devices[0].site:
            stage["host"] = site.address
        elif seat.devices[0].backend.needs_cores:
            stage["threads"] = layout.setting.threads
            if self._goal == "latency" and len(layout.seats) > 1:  # only one works at a time
                stage["cores"] = usable_cores()
        return stage


def _local_pids(pipeline: Pipeline, layout: Layout) -> list[int]:
    stages = zip(pipeline.describe()["stages"], layout.seats, strict=True)
    return [pid for stage, seat in stages if not seat.devices[0].site for pid in stage["pids"]]


def resident_bytes(pids: Iterable[int]) -> int:
    """A page that several of them share counts once."""
    text = "".join(Path(f"/proc/{pid}/smaps").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Pss:\s+(\d+)", text, re.MULTILINE)))


def _field(best_first: Sequence[Layout], plain: Sequence[Layout]) -> list[Layout]:
    """The favourites, the plain layouts, and the best split, so that it gets a fair hearing."""
    split = [layout for layout in best_first if len(layout.seats) > 1]
    return list(dict.fromkeys([*best_first[:_FAVOURITES], *split[:1], *plain]))


def _heats(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    heat: list[Entry] = []
    for entry in entries:
        if heat and sum(each.layout.memory for each in [*heat, entry]) > _HEAT_MEMORY:
            yield heat
            heat = []
        heat.append(entry)
    yield heat


def _complexity(layout: Layout) -> tuple[int, int, int]:
    return len(layout.seats), layout.setting.batch, sum(len(s.devices) for s in layout.seats)
