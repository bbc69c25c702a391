"""Runs layouts for real, in turns, and picks the fastest."""

import logging
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.keys import Config
from stageline.pipeline.partition.prediction import Goal
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.tools.candidates import Shortlist
from stageline.pipeline.tools.proposal import Keys, Proposal
from stageline.pipeline.tools.workload import Workload

_SECONDS = 0.4  # for each layout in a round
_MIN_ROUNDS, _MAX_ROUNDS, _MAX_SECONDS = 3, 12, 22
_CLEAR_LEAD = 1.3  # a layout this far behind the leader after the fewest rounds runs no more
_MAX_MEMORY = 2 << 30  # layouts are loaded together, to take turns, only up to this
_TIE = 1.02  # within this, the simpler layout wins

log = logging.getLogger(__name__)


@dataclass
class Candidate:
    """A layout in a trial, with what has been measured of it."""

    proposal: Proposal
    keys: Keys  # of its configuration
    rounds: list[float] = field(default_factory=list)  # seconds, as the proposal predicts them
    resident: int = 0  # bytes of host memory that its workers hold
    failure: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def config(self) -> Config:
        """It keeps its cuts, and stays up while others take their turns."""
        return configure(self.keys | {"rebalance": None, "shutdown": None})

    def can_catch(self, leader: "Candidate") -> bool:
        """Not if it is far behind, or if even its best round lost to the leader's worst."""
        overlaps = min(self.rounds) <= max(leader.rounds) * _TIE
        return overlaps and self.seconds < leader.seconds * _CLEAR_LEAD


class Trial:
    """A comparison of layouts as running pipelines."""

    def __init__(self, load: Workload, goal: Goal) -> None:
        self._load, self._goal = load, goal

    def rank(self, shortlist: Shortlist) -> list[Candidate]:
        """The winner comes first. If a batched favourite is refused, unbatched ones step in."""
        candidates = [Candidate(each, each.keys()) for each in shortlist.proposals]
        self.run(candidates)
        if refused := [each for each in candidates if each.failure and each.proposal.adds_batching]:
            candidates = [Candidate(each, each.keys()) for each in shortlist.unbatched]
            self.run(candidates)
            candidates += refused
        finished = sorted((e for e in candidates if not e.failure), key=lambda e: e.seconds)
        if not finished:
            raise ConfigError(candidates[0].failure)
        tied = [each for each in finished if each.seconds <= finished[0].seconds * _TIE]
        winner = min(tied, key=lambda candidate: candidate.proposal.complexity)
        finished.remove(winner)
        return [winner, *finished, *(candidate for candidate in candidates if candidate.failure)]

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Measure them. It gives up once one with batching of `plan`'s own does not start."""
        for group in _loaded_together(candidates):
            with ExitStack() as stack:
                running = []
                for candidate in group:
                    number = candidates.index(candidate) + 1
                    log.info("starting layout %d of %d", number, len(candidates))
                    try:
                        running.append((candidate, stack.enter_context(Pipeline(candidate.config))))
                    except ConfigError as error:
                        candidate.failure = str(error)
                        if candidate.proposal.adds_batching:
                            return
                if running:
                    self._take_turns(running)
                for candidate, pipeline in running:
                    candidate.resident = resident_bytes(_local_pids(pipeline, candidate.proposal))

    def _take_turns(self, running: Sequence[tuple[Candidate, Pipeline]]) -> None:
        """A machine's speed drifts, so close layouts get many short turns."""
        deadline = time.monotonic() + _MAX_SECONDS
        for turn in range(1, _MAX_ROUNDS + 1):
            log.info("running %d layouts: round %d", len(running), turn)
            for candidate, pipeline in running:
                candidate.rounds.append(self._time(pipeline, candidate.proposal))
            if turn >= _MIN_ROUNDS:
                leader = min((each for each, _ in running), key=lambda each: each.seconds)
                running = [each for each in running if each[0].can_catch(leader)]
                if len(running) < 2 or time.monotonic() > deadline:
                    return

    def _time(self, pipeline: Pipeline, proposal: Proposal) -> float:
        workload = proposal.filling(self._load)
        if self._goal == "latency":
            return statistics.median(workload.latencies(pipeline, _SECONDS))
        return 1 / workload.run_full(pipeline, _SECONDS).rate


def resident_bytes(pids: Iterable[int]) -> int:
    """A page that several of them share counts once."""
    text = "".join(Path(f"/proc/{pid}/smaps").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Pss:\s+(\d+)", text, re.MULTILINE)))


def _local_pids(pipeline: Pipeline, proposal: Proposal) -> list[int]:
    stages = zip(pipeline.describe()["stages"], proposal.stages, strict=True)
    return [pid for about, own in stages if not own.layout.devices[0].site for pid in about["pids"]]


def _loaded_together(candidates: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    group: list[Candidate] = []
    for candidate in candidates:
        if group and sum(_needs(each.proposal) for each in [*group, candidate]) > _MAX_MEMORY:
            yield group
            group = []
        group.append(candidate)
    yield group


def _needs(proposal: Proposal) -> float:
    """A trial's short answers leave the cache all but empty."""
    return proposal.memory - sum(stage.cache for stage in proposal.stages)
