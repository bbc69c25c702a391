"""What the programs of one worker share on its device: kernels, weights and working memory."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core.plan import Placement
from stageline.pipeline.kernels.program import Launch, Program, Variant, Work
from stageline.pipeline.kernels.tensor import Buffer, Tensor
from stageline.pipeline.stages.gpu.driver import Command, Driver, Job, Memory, Region
from stageline.pipeline.stages.gpu.modules import Modules
from stageline.pipeline.stages.stage import Runnable


class Loaded(NamedTuple):
    """A program on the device. It keeps its memory alive, which its job does not."""

    program: Program
    scratch: Region
    job: Job

    def new_outputs(self) -> list[Array]:
        return [np.empty(tensor.shape, tensor.dtype) for tensor in self.program.outputs]


class LaunchesRefused(Exception):
    """The failure of some launches of a program, each with the error that it met."""

    def __init__(self, errors: dict[Variant, Exception]) -> None:
        super().__init__("; ".join(dict.fromkeys(map(str, errors.values()))))
        self.errors = errors


class Gpu:
    """A device, with the kernels, weights and arena that a worker's programs share."""

    def __init__(self, driver: Driver, placement: Placement) -> None:
        self.driver, self.placement = driver, placement
        self.modules = Modules(driver)
        self.segments: WeakSet[Runnable] = WeakSet()  # closing one drops its programs
        self._memories: WeakKeyDictionary[Buffer, Memory] = WeakKeyDictionary()
        self._arena: Region | None = None

    def load(self, program: Program) -> Loaded:
        """Raises LaunchesRefused if any launches cannot be built or bound."""
        self.modules.provide(each for each in program.launches if isinstance(each, Launch))
        arena = self._arena_for(program.arena_size)

        def locate(tensor: Tensor) -> Region:
            buffer, itemsize = tensor.buffer, tensor.dtype.itemsize
            start = program.offsets.get(buffer)
            memory = self._own_memory(buffer) if start is None else arena
            return Region(memory, (start or 0) + tensor.offset * itemsize, tensor.size * itemsize)

        def bind(work: Work) -> Command:
            if not isinstance(work, Launch):
                return self.driver.bind_library(work.product, *map(locate, work.arguments))
            arguments = [locate(x) if isinstance(x, Tensor) else x for x in work.arguments]
            return self.driver.bind(self.modules.module_for(work), work, arguments)

        commands, errors = [], {}
        for each in program.launches:
            try:
                commands.append(bind(each))
            except MemoryError:
                raise
            except Exception as error:  # each vendor has its own
                errors[each.variant] = error
        if errors:
            raise LaunchesRefused(errors)
        job = Job(commands, [*map(locate, program.inputs)], [*map(locate, program.outputs)])
        return Loaded(program, Region(arena, 0, program.arena_size), job)

    def reserve(self, buffers: Iterable[Buffer]) -> None:
        """Allocate ahead what lasts between runs. Raises MemoryError."""
        for buffer in buffers:
            self._own_memory(buffer)

    def make_room(self) -> None:
        """An arena is freed only once no segment has a program in it."""
        for segment in self.segments:
            segment.close()
        self._arena = None

    def _arena_for(self, size: int) -> Memory:
        if self._arena is None or size > self._arena.size:
            # Earlier captures keep the arena that they were recorded with. As it at least doubles
            # each time, all the old ones together are smaller than the new one.
            size = max(size, 2 * self._arena.size if self._arena else 0)
            self._arena = Region(self._allocate(size), 0, size)
        return self._arena.memory

    def _own_memory(self, buffer: Buffer) -> Memory:
        """The memory of a buffer that is not in the arena."""
        if buffer not in self._memories:
            memory = self._allocate(buffer.size)
            if buffer.size and buffer.data:
                values = Tensor.whole(buffer, [buffer.count]).values()
                self.driver.upload(Region(memory, 0, buffer.size), values)
            self._memories[buffer] = memory
        return self._memories[buffer]

    def _allocate(self, size: int) -> Memory:
        try:
            return self.driver.allocate(max(size, 1))
        except Exception as error:  # each vendor has its own
            raise MemoryError(f"cannot allocate {size:,} bytes on the device: {error}") from error
