"""Nodes that run on a GPU.

The first run at a shape lowers them, runs the launches one by one, records them and checks the
recording. Later runs copy the inputs to the same addresses and replay it.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.kernels.lowering import Lowering
from stageline.pipeline.kernels.program import Target, Variant
from stageline.pipeline.stages.captures import Captures
from stageline.pipeline.stages.gpu.driver import Job, LaunchError, Runner
from stageline.pipeline.stages.gpu.gpu import Gpu, LaunchesRefused, Loaded
from stageline.pipeline.stages.gpu.tuner import Refusals, Tuner
from stageline.pipeline.stages.stage import Mode, Outputs, Ran, Upcoming

log = logging.getLogger(__name__)

_REPEATS, _ROUNDS = 3, 2  # of each launch that is timed

T = TypeVar("T")


class Capture(NamedTuple):
    """A loaded program, and its runner: a recording, if the driver makes them."""

    loaded: Loaded
    runner: Runner


class GpuSegment:
    """A segment on a GPU, with a capture for each shape."""

    def __init__(self, lowering: Lowering, gpu: Gpu) -> None:
        self._lowering, self._gpu, self._tuner = lowering, gpu, Tuner(gpu)
        driver, half = gpu.driver, gpu.placement.precision == "fp16"
        self._target = Target(driver.serial, half, driver.libraries)
        self._captures: Captures[Capture] = Captures()
        self._warned = False
        self._logged: set[str] = set()  # reasons for refusals
        gpu.segments.add(self)

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        return self._with_fallbacks(partial(self._run, inputs, outputs, upcoming))

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        """Launches are repeated to dilute the cost of waiting. The best of some rounds counts."""
        loaded, _ = self._captures.get(self._lowering.key(inputs)) or self.prepare(inputs)
        launcher = self._gpu.driver.launcher
        launcher(Job([], loaded.job.inputs, [])).run(inputs, [])

        def seconds(job: Job) -> float:
            started = time.monotonic()
            launcher(job).run([], [])
            return (time.monotonic() - started) / _REPEATS

        jobs = [Job([command] * _REPEATS, [], []) for command in loaded.job.commands]
        rounds = [list(map(seconds, jobs)) for _ in range(_ROUNDS)]
        by_launch = zip(loaded.program.launches, *rounds, strict=True)
        return [(launch.nodes[0], min(times)) for launch, *times in by_launch]

    def close(self) -> None:
        _release(self._captures.clear())

    def prepare(self, inputs: Sequence[Array]) -> Capture:
        """The launches for inputs like these, not recorded."""
        return self._with_fallbacks(partial(self._prepare, inputs))

    def _with_fallbacks(self, attempt: Callable[[Refusals], T]) -> T:
        """Try again without any launch that is refused: a similar product's winner may not suit."""
        refused: dict[Variant, Exception] = {}
        while True:
            try:
                result = attempt(refused)
                break
            except Exception as error:
                self._gpu.driver.check()
                if not isinstance(error, LaunchesRefused):
                    raise
                errors = error.errors
            if errors.keys() <= refused.keys():  # those launches have no other way
                raise next(iter(errors.values()))
            refused |= errors
        for (nodes, _), reason in refused.items():
            if str(reason) not in self._logged:
                self._logged.add(str(reason))
                device = self._gpu.placement.device
                log.warning("%s takes another way for node %r: %s", device, nodes[0], reason)
        return result

    def _run(
        self,
        inputs: Sequence[Array],
        outputs: Outputs,
        upcoming: Upcoming | None,
        refused: Refusals,
    ) -> Ran:
        key, captures = self._lowering.key(inputs), self._gpu.placement.capture
        known = self._captures.get(key)
        loaded, runner = known or self._prepare(inputs, refused)
        tensors, faults = loaded.program.outputs, loaded.program.faults
        fault = [np.zeros((), np.int32)] if faults else []
        arrays = outputs.reserve([(x.dtype, x.shape) for x in tensors[: len(tensors) - len(fault)]])
        try:
            copy_seconds = runner.run(inputs, [*arrays, *fault], upcoming)
        except Exception as error:
            _release(self._captures.drop(key))  # or this shape might fail for good
            if isinstance(error, LaunchError):
                raise LaunchesRefused(
                    {loaded.program.launches[error.position].variant: error}
                ) from error
            raise
        if fault and fault[0]:
            raise IndexError(faults[int(fault[0]) - 1])
        if not known:
            # Only launches that have run are recorded: some drivers crash on recording a bad one.
            recorded = self._record(loaded, inputs, [*arrays, *fault]) if captures else None
            _release(self._captures.add(key, Capture(loaded, recorded or runner)))
        mode: Mode = "replay" if known else "capture"
        return Ran(mode if captures else "eager", copy_seconds)

    def _prepare(self, inputs: Sequence[Array], refused: Refusals) -> Capture:
        tuned = replace(self._target, choose=partial(self._tuner.choose, refused=refused))
        try:
            loaded = self._gpu.load(self._lowering.lower(inputs, tuned))
        except MemoryError:
            self._gpu.make_room()
            loaded = None  # the second try is not tuned, since tuning takes memory too
        loaded = loaded or self._gpu.load(self._lowering.lower(inputs, self._target))
        return Capture(loaded, self._gpu.driver.launcher(loaded.job))

    def _record(
        self, loaded: Loaded, inputs: Sequence[Array], expected: Sequence[Array]
    ) -> Runner | None:
        """A recording that gives the very bits that the launches gave, from memory full of NaNs."""
        if not loaded.job.commands:
            return None
        runner, replayed = None, loaded.new_outputs()
        try:
            if runner := self._tuner.record(loaded.job, inputs, replayed):
                self._gpu.driver.fill(loaded.scratch, 0xFF)
                runner.run(inputs, replayed)
                if any(a.tobytes() != b.tobytes() for a, b in zip(replayed, expected, strict=True)):
                    raise ValueError("a replay did not give what the launches gave")
        except Exception as error:
            self._gpu.driver.check()
            if runner:
                runner.close()
            if not self._warned:
                device, self._warned = self._gpu.placement.device, True
                log.warning("%s cannot record, so it launches kernels singly: %s", device, error)
            return None
        return runner


def _release(captures: Sequence[Capture]) -> None:
    for capture in captures:
        capture.runner.close()
