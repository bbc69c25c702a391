"""A stage on a GPU: everything but the vendor's calls, which are a `Driver`'s.

The first run at a shape lowers the graph, runs its launches one by one and records them. Later
runs copy the inputs to the same addresses and replay the recording.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from stageline.pipeline.kernels.lowering import Lowering
from stageline.pipeline.kernels.program import Buffer, Launch, Program, Tensor
from stageline.pipeline.plan import Part, Placement
from stageline.pipeline.stages.captures import Captures
from stageline.pipeline.stages.stage import DeviceInfo, Mode, Outputs, Ran
from stageline.proto.arrays import Array

log = logging.getLogger(__name__)

_REPEATS = 3

Memory = Any  # a driver's block of device memory, freed with its last reference
Kernel = Any  # a driver's compiled kernel
Bound = Any  # a kernel with its sizes and arguments


class Pointer(NamedTuple):
    memory: Memory
    offset: int


class Recording(Protocol):
    def replay(self) -> None: ...

    def close(self) -> None: ...


class Driver(Protocol):
    """Launches and replays are queued, and run in order. Copies return once they are done."""

    info: DeviceInfo

    def allocate(self, size: int) -> Memory: ...

    def upload(self, target: Pointer, array: Array) -> None: ...

    def download(self, array: Array, source: Pointer) -> None: ...

    def compile(self, source: str) -> Kernel: ...

    def bind(
        self, kernel: Kernel, groups: int, threads: int, arguments: Sequence[Pointer | np.generic]
    ) -> Bound: ...

    def launch(self, launches: Sequence[Bound]) -> None: ...

    def record(self, launches: Sequence[Bound]) -> Recording | None:
        """Record without running. None if the device cannot, which leaves the launches as such."""

    def synchronize(self) -> None: ...


@dataclass
class Capture:
    """A recording holds no reference to the memory and the kernels that it uses. This does."""

    program: Program
    arena: Memory
    launches: list[Bound]
    recording: Recording | None = None


class DeviceStage:
    def __init__(self, part: Part, placement: Placement, driver: Driver) -> None:
        self._placement = placement
        self._driver = driver
        self._lowering = Lowering(part.path, part.shapes)
        self._captures: Captures[Capture] = Captures()
        self._kernels: dict[str, Kernel] = {}
        self._constants: WeakKeyDictionary[Buffer, Memory] = WeakKeyDictionary()
        self._arena: Memory = None
        self._arena_size = -1
        self.device_name = driver.info.name
        self.replay = driver.info.replay if placement.capture else "none"

    def run(self, inputs: Sequence[Array], outputs: Outputs) -> Ran:
        key = self._lowering.key(inputs)
        capture = self._captures.get(key)
        mode: Mode = "replay" if capture else "capture"
        capture = capture or self._prepare(self._lowering.lower(inputs))
        copy_seconds = self._execute(capture, inputs, outputs)
        if mode == "capture":
            # Only launches that have run are recorded: some drivers crash on recording a bad one.
            capture.recording = self._record(capture)
            self._release(self._captures.add(key, capture))
        return Ran(mode if self._placement.capture else "eager", copy_seconds)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        """The inputs must have run before. Launches are repeated, to dilute the cost of waiting."""
        capture = self._captures.get(self._lowering.key(inputs))
        assert capture is not None
        self._upload(capture, inputs)
        times = []
        for launch, bound in zip(capture.program.launches, capture.launches, strict=True):
            started = time.monotonic()
            self._driver.launch([bound] * _REPEATS)
            self._driver.synchronize()
            times.append((launch.node, (time.monotonic() - started) / _REPEATS))
        return times

    def close(self) -> None:
        self._release(self._captures.clear())

    def _execute(self, capture: Capture, inputs: Sequence[Array], outputs: Outputs) -> float:
        """Returns the time spent copying."""
        driver, program = self._driver, capture.program
        started = time.monotonic()
        self._upload(capture, inputs)
        uploaded = time.monotonic()

        if capture.recording:
            capture.recording.replay()
        else:
            driver.launch(capture.launches)
        driver.synchronize()
        computed = time.monotonic()

        fault = np.zeros((), np.int32)
        arrays = outputs.reserve([(tensor.dtype, tensor.shape) for tensor in program.outputs])
        for tensor, array in zip([*program.outputs, program.fault], [*arrays, fault], strict=True):
            if tensor is not None and array.size:
                driver.download(array, self._locate(tensor, capture))
        if fault:
            raise IndexError(program.faults[fault - 1])
        return (uploaded - started) + (time.monotonic() - computed)

    def _upload(self, capture: Capture, inputs: Sequence[Array]) -> None:
        tensors = [*capture.program.inputs, capture.program.fault]
        for tensor, array in zip(tensors, [*inputs, np.zeros((), np.int32)], strict=True):
            if tensor is not None and array.size:
                self._driver.upload(self._locate(tensor, capture), array)

    def _prepare(self, program: Program) -> Capture:
        if program.arena_size > self._arena_size:
            # Earlier captures keep the arena that they were recorded with. As it at least doubles
            # each time, all the old ones together are smaller than the new one.
            size = max(program.arena_size, 2 * self._arena_size)
            self._arena, self._arena_size = self._allocate(size), size
        capture = Capture(program, self._arena, [])
        capture.launches += [self._bind(launch, capture) for launch in program.launches]
        return capture

    def _bind(self, launch: Launch, capture: Capture) -> Bound:
        if launch.source not in self._kernels:
            self._kernels[launch.source] = self._driver.compile(launch.source)
        arguments = [
            self._locate(argument, capture) if isinstance(argument, Tensor) else argument
            for argument in launch.arguments
        ]
        kernel = self._kernels[launch.source]
        return self._driver.bind(kernel, launch.groups, launch.threads, arguments)

    def _locate(self, tensor: Tensor, capture: Capture) -> Pointer:
        buffer, offset = tensor.buffer, tensor.offset * tensor.dtype.itemsize
        if buffer.data is None:
            return Pointer(capture.arena, capture.program.offsets[buffer] + offset)
        if buffer not in self._constants:
            memory = self._allocate(buffer.size)
            if buffer.size:
                self._driver.upload(Pointer(memory, 0), buffer.data)
            self._constants[buffer] = memory
        return Pointer(self._constants[buffer], offset)

    def _allocate(self, size: int) -> Memory:
        try:
            return self._driver.allocate(max(size, 1))
        except Exception as error:  # each vendor has its own
            raise MemoryError(f"cannot allocate {size:,} bytes on the device: {error}") from error

    def _record(self, capture: Capture) -> Recording | None:
        if not self._placement.capture or not capture.launches:
            return None
        try:
            return self._driver.record(capture.launches)
        except Exception as error:
            device = self._placement.device
            log.warning("%s cannot record, so it launches kernels singly: %s", device, error)
            return None

    def _release(self, captures: Sequence[Capture]) -> None:
        for capture in captures:
            if capture.recording:
                capture.recording.close()
