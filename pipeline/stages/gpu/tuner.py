"""Finds the fastest way to do a piece of work, once for each device and size of work.

The first entrant has to work, since the others are checked against it. Any other that fails, be it
when it is built, bound, run or timed, drops out of the race.
"""

import logging
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core import cache
from stageline.pipeline.core.difference import TOLERANCE, difference, tolerance_for, widened
from stageline.pipeline.kernels import arena
from stageline.pipeline.kernels.program import Contest, Launch, Way, Work, first_entrant
from stageline.pipeline.kernels.tensor import Tensor
from stageline.pipeline.stages.gpu.driver import Job, Runner, Unsuited
from stageline.pipeline.stages.gpu.gpu import Gpu, Loaded, Refused

MIN_OPERATIONS = 1 << 20  # less work than this takes about as long as launching it

_REPEATS = 4  # of the commands in one timed run, to dilute the cost of waiting for it
_ROUNDS, _SECONDS = 7, 0.1
_MARGIN = 1.05  # a later entrant has to win by this, or it is taken for noise

Trials = Mapping[str, Callable[[], object]]
Refusals = Mapping[Way, Exception]

log = logging.getLogger(__name__)


class Tuner:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._key = "winner", gpu.driver.info, gpu.driver.compiler, gpu.placement.precision
        self._winners: dict[Hashable, str] = {}

    def choose(self, contest: Contest, refused: Refusals) -> list[Work]:
        """If the winner is among the `refused`, the others race without it.

        One that is only unsuited to this piece of work stays the winner for its like. One that has
        failed is replaced for good.
        """
        if contest.operations < MIN_OPERATIONS:
            return first_entrant(contest)
        winner = self._winner_of(contest)
        work = contest.entrants[winner]()
        errors = [refused[each.way] for each in work if each.way in refused]
        if not errors or winner == next(iter(contest.entrants)):
            return work
        others = {name: each for name, each in contest.entrants.items() if name != winner}
        rest = replace(contest, entrants=others)
        if not all(isinstance(error, Unsuited) for error in errors):
            key = contest.key, *contest.entrants
            self._winners[key] = self._winner_of(rest)
            cache.keep((self._key, key), self._winners[key])
        return self.choose(rest, refused)

    def record(self, job: Job, inputs: Sequence[Array], outputs: Sequence[Array]) -> Runner | None:
        """Record the job in the fastest way that there is. Finding it may run the job."""
        if not (ways := self._gpu.driver.recorders(job)):
            return None

        def enter(stack: ExitStack) -> Trials:
            trials: dict[str, Callable[[], object]] = {}
            for name, way in ways.items():
                with self._entering(name, is_first=not trials):
                    trials[name] = partial(stack.enter_context(closing(way())).run, inputs, outputs)
            return trials

        moved = sum(region.size for region in [*job.inputs, *job.outputs])
        first, winner = next(iter(ways)), self._winner(moved.bit_length(), [*ways], enter)
        with self._entering(winner, is_first=winner == first):
            return ways[winner]()
        return ways[first]()

    def _winner_of(self, contest: Contest) -> str:
        return self._winner(contest.key, [*contest.entrants], partial(self._enter, contest))

    def _winner(self, key: Hashable, names: list[str], enter: Callable[[ExitStack], Trials]) -> str:
        def race() -> str:
            with ExitStack() as stack:
                name = _fastest(enter(stack))
            self._gpu.driver.check()  # a race on a lost context has no winner to keep
            return name

        key = key, *names
        if len(names) > 1 and key not in self._winners:
            self._winners[key] = cache.cached((self._key, key), race)
        return self._winners.get(key, names[0])

    def _enter(self, contest: Contest, stack: ExitStack) -> Trials:
        """An entrant may race only if it agrees with the first on made-up inputs."""
        gpu, random = self._gpu, np.random.default_rng(0)
        reads, writes = _whole(contest.reads), _whole(contest.writes)
        inputs = [(random.random(x.shape, np.float32) + 0.5).astype(x.dtype) for x in reads]
        works: dict[str, list[Work]] = {}
        for name, entrant in contest.entrants.items():
            with self._entering(name, is_first=not works):
                works[name] = entrant()
        gpu.modules.provide(x for work in works.values() for x in work if isinstance(x, Launch))
        trials: dict[str, Callable[[], object]] = {}
        expected: list[Array] = []
        for name, work in works.items():
            with self._entering(name, is_first=not trials):
                # The inputs count as outputs too, so that they last through the repeats.
                loaded = gpu.load(arena.place(work, reads, [*writes, *reads]))
                gpu.driver.fill(loaded.scratch, 0xFF)
                gpu.driver.launcher(loaded.job).run(inputs, outputs := loaded.new_outputs())
                if not trials:
                    expected = outputs
                elif not all(map(self._agree, outputs, expected)):
                    log.warning("on %s, %s is not exact enough", gpu.driver.info.name, name)
                    continue
                trials[name] = partial(_repeat, self._recorded(loaded, stack), loaded)
        return trials

    @contextmanager
    def _entering(self, name: str, is_first: bool) -> Iterator[None]:
        """Swallows the error of any entrant but the first."""
        try:
            yield
        except Exception as error:  # each vendor has its own
            if is_first:
                raise
            self._gpu.driver.check()
            _drop_out(name, error)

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
        for position, name in enumerate([*best]):
            started = time.monotonic()
            try:
                trials[name]()
            except Exception as error:
                if not position:
                    raise
                _drop_out(name, error)
                del best[name]
            else:
                seconds = (time.monotonic() - started) * (_MARGIN if position else 1)
                best[name] = min(best[name], seconds)
        if done and time.monotonic() > deadline:
            break
    return min(best, key=best.__getitem__)


def _drop_out(name: str, error: Exception) -> None:
    """It is no news that a way does not suit some work."""
    errors = error.errors.values() if isinstance(error, Refused) else [error]
    if not all(isinstance(each, Unsuited) for each in errors):
        log.warning("%r drops out of a race: %s", name, error)
