"""Finds the fastest way to do a piece of work, once for each device and size of work."""

import logging
import time
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stageline.pipeline.cache import cached
from stageline.pipeline.difference import TOLERANCE, difference, tolerance_for, widened
from stageline.pipeline.kernels import arena
from stageline.pipeline.kernels.program import Contest, Launch, Way, Work, first_entrant
from stageline.pipeline.kernels.tensor import Tensor
from stageline.pipeline.stages.gpu.driver import Job, Runner, Unsuited
from stageline.pipeline.stages.gpu.gpu import Gpu, Loaded
from stageline.proto.arrays import Array

MIN_OPERATIONS = 1 << 20  # less work than this takes about as long as launching it

_REPEATS = 4  # of the commands in one timed run, to dilute the cost of waiting for it
_ROUNDS, _SECONDS = 7, 0.1
_MARGIN = 1.05  # a later entrant has to win by this, or it is taken for noise

Trials = Mapping[str, Callable[[], object]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Winner:
    name: str


class Tuner:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._key = gpu.driver.info, gpu.driver.compiler, gpu.placement.precision
        self._winners: dict[Hashable, str] = {}

    def choose(self, contest: Contest, refused: Container[Way] = ()) -> list[Work]:
        """If the winner is among the `refused`, the others race without it."""
        if contest.operations < MIN_OPERATIONS:
            return first_entrant(contest)
        winner = self._winner(contest.key, [*contest.entrants], partial(self._enter, contest))
        work = contest.entrants[winner]()
        if winner == next(iter(contest.entrants)) or not any(x.way in refused for x in work):
            return work
        others = {name: each for name, each in contest.entrants.items() if name != winner}
        return self.choose(replace(contest, entrants=others), refused)

    def record(self, job: Job, inputs: Sequence[Array], outputs: Sequence[Array]) -> Runner | None:
        """Record the job in the fastest way that there is. Finding it may run the job."""
        ways = self._gpu.driver.recorders(job)

        def enter(stack: ExitStack) -> Trials:
            runners = {name: stack.enter_context(closing(way())) for name, way in ways.items()}
            return {name: partial(each.run, inputs, outputs) for name, each in runners.items()}

        moved = sum(region.size for region in [*job.inputs, *job.outputs])
        return ways[self._winner(moved.bit_length(), [*ways], enter)]() if ways else None

    def _winner(self, key: Hashable, names: list[str], enter: Callable[[ExitStack], Trials]) -> str:
        def race() -> _Winner:
            with ExitStack() as stack:
                return _Winner(_fastest(enter(stack)))

        key = key, *names
        if len(names) > 1 and key not in self._winners:
            self._winners[key] = cached(_Winner, (self._key, key), race).name
        return self._winners.get(key, names[0])

    def _enter(self, contest: Contest, stack: ExitStack) -> Trials:
        """An entrant may race only if it agrees with the first on made-up inputs."""
        gpu, random = self._gpu, np.random.default_rng(0)
        reads, writes = _whole(contest.reads), _whole(contest.writes)
        inputs = [(random.random(x.shape, np.float32) + 0.5).astype(x.dtype) for x in reads]
        works = {name: entrant() for name, entrant in contest.entrants.items()}
        gpu.modules.provide(x for work in works.values() for x in work if isinstance(x, Launch))
        trials: dict[str, Callable[[], object]] = {}
        expected: list[Array] = []
        for name, work in works.items():
            try:
                # The inputs count as outputs too, so that they last through the repeats.
                loaded = gpu.load(arena.place(work, reads, [*writes, *reads]))
                gpu.driver.fill(loaded.scratch, 0xFF)
                gpu.driver.launcher(loaded.job).run(inputs, outputs := loaded.new_outputs())
                expected = expected or outputs
                if all(map(self._agree, outputs, expected)):
                    trials[name] = partial(_repeat, self._recorded(loaded, stack), loaded)
                else:
                    log.warning("on %s, %s is not exact enough", gpu.driver.info.name, name)
            except Unsuited:
                if not expected:
                    raise
        return trials

    def _agree(self, actual: Array, expected: Array) -> bool:
        """Integers are left out, since the last bit of a float can flip one."""
        tolerance = tolerance_for(expected, widened(TOLERANCE, [self._gpu.placement]))
        return expected.dtype.kind != "f" or difference(actual, expected) <= tolerance

    def _recorded(self, loaded: Loaded, stack: ExitStack) -> Runner:
        """As it will run if it can: recorded, so that the cost of launching does not count."""
        driver, job = self._gpu.driver, Job([*loaded.job.commands] * _REPEATS, [], [])
        for record in driver.recorders(job).values():
            with suppress(Exception):  # the capture that needs it will say why
                return stack.enter_context(closing(record()))
        return driver.launcher(job)


def _repeat(runner: Runner, memory: Loaded) -> None:
    """`memory` has only to last as long as the runner."""
    runner.run([], [])


def _whole(tensors: Sequence[Tensor]) -> list[Tensor]:
    buffers = dict.fromkeys(tensor.buffer for tensor in tensors if not tensor.is_constant)
    return [Tensor.whole(buffer, [buffer.count]) for buffer in buffers]


def _fastest(trials: Trials) -> str:
    """They take turns, and each counts with its best time, since noise only ever adds."""
    best = dict.fromkeys(trials, float("inf"))
    deadline = time.monotonic() + _SECONDS
    for done in range(_ROUNDS):
        for position, (name, trial) in enumerate(trials.items()):
            started = time.monotonic()
            trial()
            best[name] = min(
                best[name], (time.monotonic() - started) * (_MARGIN if position else 1)
            )
        if done and time.monotonic() > deadline:
            break
    return min(best, key=best.__getitem__)
