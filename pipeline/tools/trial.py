"""Runs layouts for real, in turns, and picks the fastest."""

import logging
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stageline.common.errors import ConfigError
from stageline.pipeline.core.cores import usable_cores
from stageline.pipeline.core.plan import Host
from stageline.pipeline.graph.graph import name_of, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.partition.kept import held_by
from stageline.pipeline.partition.layouts import Goal, Layout, StageLayout
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.tools.candidates import Layouts
from stageline.pipeline.tools.subject import Subject

_FAVOURITES = 3
_SECONDS = 0.4  # for each layout in a round
_MIN_ROUNDS, _MAX_ROUNDS, _MAX_SECONDS = 3, 12, 22
_CLEAR_LEAD = 1.3  # a layout this far behind the leader after the fewest rounds runs no more
_MAX_MEMORY = 2 << 30  # layouts are loaded together, to take turns, only up to this
_TIE = 1.02  # within this, the simpler layout wins

log = logging.getLogger(__name__)


@dataclass
class Candidate:
    """A layout in a trial, with what has been measured of it."""

    layout: Layout
    keys: dict[str, Any]  # of its configuration
    rounds: list[float] = field(default_factory=list)  # seconds, as the layout predicts them
    resident: int = 0  # bytes of host memory that its workers hold
    failure: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def can_catch(self, leader: "Candidate") -> bool:
        """Not if it is far behind, or if even its best round lost to the leader's worst."""
        overlaps = min(self.rounds) <= max(leader.rounds) * _TIE
        return overlaps and self.seconds < leader.seconds * _CLEAR_LEAD


class Trial:
    """A comparison of the most promising layouts as running pipelines."""

    def __init__(self, subject: Subject, goal: Goal, layouts: Layouts) -> None:
        self._subject, self._goal, self._layouts = subject, goal, layouts

    def run(self) -> list[Candidate]:
        """The winner comes first. If a batched favourite is refused, unbatched ones step in."""
        layouts = self._layouts
        candidates = self._run_all(_shortlist(layouts.best_first, layouts.plain))
        if any(
            candidate.failure and candidate.layout.setting.batch > 1 for candidate in candidates
        ):
            unbatched = [layout for layout in layouts.best_first if layout.setting.batch == 1]
            failed = [candidate for candidate in candidates if candidate.failure][:1]
            candidates = self._run_all(_shortlist(unbatched, layouts.plain)) + failed
        finished = sorted((e for e in candidates if not e.failure), key=lambda e: e.seconds)
        if not finished:
            raise ConfigError(candidates[0].failure)
        tied = [
            candidate for candidate in finished if candidate.seconds <= finished[0].seconds * _TIE
        ]
        winner = min(tied, key=lambda candidate: _complexity(candidate.layout))
        finished.remove(winner)
        return [winner, *finished, *(candidate for candidate in candidates if candidate.failure)]

    def _run_all(self, layouts: Sequence[Layout]) -> list[Candidate]:
        candidates = [
            Candidate(layout, {**self._subject.keys, **self._keys(layout)}) for layout in layouts
        ]
        for group in self._loaded_together(candidates):
            with ExitStack() as stack:
                running = []
                for candidate in group:
                    log.info(
                        "starting layout %d of %d", candidates.index(candidate) + 1, len(candidates)
                    )
                    try:
                        running.append(
                            (candidate, stack.enter_context(Pipeline.from_config(candidate.keys)))
                        )
                    except ConfigError as error:
                        candidate.failure = str(error)
                        if candidate.layout.setting.batch > 1:
                            return candidates
                if running:
                    self._take_turns(running)
                for candidate, pipeline in running:
                    candidate.resident = resident_bytes(_local_pids(pipeline, candidate.layout))
        return candidates

    def _loaded_together(self, candidates: Sequence[Candidate]) -> Iterator[list[Candidate]]:
        group: list[Candidate] = []
        for candidate in candidates:
            if (
                group
                and sum(self._needs(each.layout) for each in [*group, candidate]) > _MAX_MEMORY
            ):
                yield group
                group = []
            group.append(candidate)
        yield group

    def _needs(self, layout: Layout) -> float:
        """A trial's short answers leave the cache all but empty."""
        return layout.memory - sum(
            held_by(self._subject.cache, set(self._nodes(stage))) * len(stage.devices)
            for stage in layout.stages
        )

    def _nodes(self, stage: StageLayout) -> Sequence[ir.Node]:
        return self._subject.model.graph.nodes[stage.nodes.start : stage.nodes.stop]

    def _take_turns(self, running: Sequence[tuple[Candidate, Pipeline]]) -> None:
        """A machine's speed drifts, so close layouts get many short turns."""
        deadline = time.monotonic() + _MAX_SECONDS
        for turn in range(1, _MAX_ROUNDS + 1):
            log.info("running %d layouts: round %d", len(running), turn)
            for candidate, pipeline in running:
                candidate.rounds.append(self._time(pipeline, candidate.layout))
            if turn >= _MIN_ROUNDS:
                leader = min((each for each, _ in running), key=lambda each: each.seconds)
                running = [each for each in running if each[0].can_catch(leader)]
                if len(running) < 2 or time.monotonic() > deadline:
                    return

    def _time(self, pipeline: Pipeline, layout: Layout) -> float:
        workload = self._subject.workload(layout.setting.batch)
        if self._goal == "latency":
            return statistics.median(workload.latencies(pipeline, _SECONDS))
        return 1 / workload.run_full(pipeline, _SECONDS).rate

    def _keys(self, layout: Layout) -> dict[str, Any]:
        keys: dict[str, Any] = {"stages": [self._stage(layout, each) for each in layout.stages]}
        for site in (stage.devices[0].site for stage in layout.stages):
            if isinstance(site, Host):
                files = {"token_file": site.token_file, "ca": site.ca}
                keys["workers"] = {key: str(path) for key, path in files.items() if path}
        if layout.setting.batch > 1:
            rows = len(next(iter(self._subject.sample.values())))
            keys["batching"] = {"max_size": layout.setting.batch * rows}
        return keys

    def _stage(self, layout: Layout, stage: StageLayout) -> dict[str, Any]:
        first, devices = stage.devices[0], list(map(str, stage.devices))
        keys: dict[str, Any] = {"device": devices[0]}
        if len(set(devices)) > 1:
            keys = {"replicas": devices}
        elif len(devices) > 1:
            keys["replicas"] = len(devices)
        if stage is not layout.stages[-1]:
            nodes = self._nodes(stage)
            read = {value for node in nodes for value in reads(node)}
            ends = [name_of(writes(node)[0]) for node in nodes if read.isdisjoint(writes(node))]
            keys["until"] = ends[0] if len(ends) == 1 else ends
        if (precision := self._layouts.precisions[first]) != "fp32":
            keys["precision"] = precision
        if first.site:
            keys["host"] = first.site.address
        elif first.backend.needs_cores:
            keys["threads"] = layout.setting.threads
            if self._goal == "latency" and len(layout.stages) > 1:  # only one works at a time
                keys["cores"] = usable_cores()
        return keys


def _local_pids(pipeline: Pipeline, layout: Layout) -> list[int]:
    stages = zip(pipeline.describe()["stages"], layout.stages, strict=True)
    return [pid for about, stage in stages if not stage.devices[0].site for pid in about["pids"]]


def resident_bytes(pids: Iterable[int]) -> int:
    """A page that several of them share counts once."""
    text = "".join(Path(f"/proc/{pid}/smaps").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Pss:\s+(\d+)", text, re.MULTILINE)))


def _shortlist(best_first: Sequence[Layout], plain: Sequence[Layout]) -> list[Layout]:
    """The favourites, the plain layouts, and the best split, in case it is underrated."""
    split = [layout for layout in best_first if len(layout.stages) > 1]
    return list(dict.fromkeys([*best_first[:_FAVOURITES], *split[:1], *plain]))


def _complexity(layout: Layout) -> tuple[int, int, int]:
    return len(layout.stages), layout.setting.batch, sum(len(s.devices) for s in layout.stages)
