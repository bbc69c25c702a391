"""One stage in the benchmark's own process, so that nothing but the stage is timed."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.workloads import Request
from stageline.pipeline.core.plan import Device, Part, Placement
from stageline.pipeline.stages import import_backend
from stageline.pipeline.stages.stage import ArrayOutputs


class Direct:
    def __init__(self, path: Path, device: str, **settings: Any) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        self._inputs = [value.name for value in graph.input]
        part = Part(str(path), self._inputs, [value.name for value in graph.output])
        self.stage = import_backend(device).load(part, Placement(Device(device), [], **settings))

    def __call__(self, request: Request) -> list[np.ndarray]:
        self.stage.run([request[name] for name in self._inputs], kept := ArrayOutputs())
        return kept.arrays

    def close(self) -> None:
        self.stage.close()


def rate(run: Callable[[], object], seconds: float) -> Callable[[], float]:
    """A contender: runs per second."""

    def measure() -> float:
        count, started = 0, time.monotonic()
        while time.monotonic() < started + seconds:
            run()
            count += 1
        return count / (time.monotonic() - started)

    return measure
