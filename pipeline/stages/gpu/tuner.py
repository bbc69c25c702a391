"""Finds the fastest way to do a piece of work, once for each device and size of work.

The first candidate has to work, since the others are checked against it. Any other that fails,
be it when it is built, bound, run or timed, is left out.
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
from stageline.pipeline.kernels.program import Launch, TuningTask, Variant, Work, first_candidate
from stageline.pipeline.kernels.tensor import Tensor
from stageline.pipeline.stages.gpu.driver import Job, Runner, Unsuited
from stageline.pipeline.stages.gpu.gpu import Gpu, LaunchesRefused, Loaded

MIN_OPERATIONS = 1 << 20  # less work than this takes about as long as launching it

_REPEATS = 4  # a timed run repeats the commands, to dilute the cost of waiting for it
_ROUNDS, _SECONDS = 7, 0.1
_MARGIN = 1.05  # a later candidate has to win by this, or it is taken for noise

Runs = Mapping[str, Callable[[], object]]
Refusals = Mapping[Variant, Exception]

log = logging.getLogger(__name__)


class Tuner:
    """The autotuner of one device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._key = "winner", gpu.driver.info, gpu.driver.compiler, gpu.placement.precision
        self._winners: dict[Hashable, str] = {}

    def choose(self, task: TuningTask, refused: Refusals) -> list[Work]:
        """If the winner is among the `refused`, the fastest of the others is taken.

        One that is only unsuited to this piece of work stays the winner for its like. One that has
        failed is replaced for good.
        """
        if task.operations < MIN_OPERATIONS:
            return first_candidate(task)
        winner = self._winner_of(task)
        work = task.candidates[winner]()
        errors = [refused[each.variant] for each in work if each.variant in refused]
        if not errors or winner == next(iter(task.candidates)):
            return work
        others = {name: each for name, each in task.candidates.items() if name != winner}
        rest = replace(task, candidates=others)
        if not all(isinstance(error, Unsuited) for error in errors):
            key = task.key, *task.candidates
            self._winners[key] = self._winner_of(rest)
            cache.keep((self._key, key), self._winners[key])
        return self.choose(rest, refused)

    def record(self, job: Job, inputs: Sequence[Array], outputs: Sequence[Array]) -> Runner | None:
        """Record the job in the fastest way that there is. Finding it may run the job."""
        if not (ways := self._gpu.driver.recorders(job)):
            return None

        def prepare(stack: ExitStack) -> Runs:
            runs: dict[str, Callable[[], object]] = {}
            for name, way in ways.items():
                with self._tolerating(name, is_first=not runs):
                    runs[name] = partial(stack.enter_context(closing(way())).run, inputs, outputs)
            return runs

        moved = sum(region.size for region in [*job.inputs, *job.outputs])
        first, winner = next(iter(ways)), self._winner(moved.bit_length(), [*ways], prepare)
        with self._tolerating(winner, is_first=winner == first):
            return ways[winner]()
        return ways[first]()

    def _winner_of(self, task: TuningTask) -> str:
        return self._winner(task.key, [*task.candidates], partial(self._prepare, task))

    def _winner(self, key: Hashable, names: list[str], prepare: Callable[[ExitStack], Runs]) -> str:
        def measure() -> str:
            with ExitStack() as stack:
                name = _fastest(prepare(stack))
            self._gpu.driver.check()  # times from a lost context must not be kept
            return name

        key = key, *names
        if len(names) > 1 and key not in self._winners:
            self._winners[key] = cache.cached((self._key, key), measure)
        return self._winners.get(key, names[0])

    def _prepare(self, task: TuningTask, stack: ExitStack) -> Runs:
        """The candidates that agree with the first on made-up inputs, ready to be timed."""
        gpu, random = self._gpu, np.random.default_rng(0)
        reads, writes = _whole(task.reads), _whole(task.writes)
        inputs = [(random.random(x.shape, np.float32) + 0.5).astype(x.dtype) for x in reads]
        works: dict[str, list[Work]] = {}
        for name, candidate in task.candidates.items():
            with self._tolerating(name, is_first=not works):
                works[name] = candidate()
        gpu.modules.provide(x for work in works.values() for x in work if isinstance(x, Launch))
        runs: dict[str, Callable[[], object]] = {}
        expected: list[Array] = []
        for name, work in works.items():
            with self._tolerating(name, is_first=not runs):
                # The inputs count as outputs too, so that they last through the repeats.
                loaded = gpu.load(arena.place(work, reads, [*writes, *reads]))
                gpu.driver.fill(loaded.scratch, 0xFF)
                gpu.driver.launcher(loaded.job).run(inputs, outputs := loaded.new_outputs())
                if not runs:
                    expected = outputs
                elif not all(map(self._agree, outputs, expected)):
                    log.warning("on %s, %s is not exact enough", gpu.driver.info.name, name)
                    continue
                runs[name] = partial(_repeat, self._recorded(loaded, stack), loaded)
        return runs

    @contextmanager
    def _tolerating(self, name: str, is_first: bool) -> Iterator[None]:
        """Swallow the error of any candidate but the first."""
        try:
            yield
        except Exception as error:  # each vendor has its own
            if is_first:
                raise
            self._gpu.driver.check()
            _leave_out(name, error)

    def _agree(self, actual: Array, expected: Array) -> bool:
        """Integers are left out, since the last bit of a float can flip one."""
        tolerance = tolerance_for(expected, widened(TOLERANCE, [self._gpu.placement]))
        return expected.dtype.kind != "f" or difference(actual, expected) <= tolerance

    def _recorded(self, loaded: Loaded, stack: ExitStack) -> Runner:
        """The job, recorded if it can be, so that the cost of launching does not count."""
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


def _fastest(runs: Runs) -> str:
    """The runs take turns, and each counts with its best time, since noise only ever adds."""
    best = dict.fromkeys(runs, float("inf"))
    deadline = time.monotonic() + _SECONDS
    for done in range(_ROUNDS):
        for position, name in enumerate([*best]):
            started = time.monotonic()
            try:
                runs[name]()
            except Exception as error:
                if not position:
                    raise
                _leave_out(name, error)
                del best[name]
            else:
                seconds = (time.monotonic() - started) * (_MARGIN if position else 1)
                best[name] = min(best[name], seconds)
        if done and time.monotonic() > deadline:
            break
    return min(best, key=best.__getitem__)


def _leave_out(name: str, error: Exception) -> None:
    """Warn of a candidate's failure, unless it is only unsuited to the work, which is common."""
    errors = error.errors.values() if isinstance(error, LaunchesRefused) else [error]
    if not all(isinstance(each, Unsuited) for each in errors):
        log.warning("%r is left out of tuning: %s", name, error)
