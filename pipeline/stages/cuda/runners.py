"""The ways in which a job runs on CUDA.

Tensors pass through pinned memory of our own. Pinning the request's slot would save a copy, but
slots move and give their pages back, behind the driver's back.
"""

import ctypes
import gc
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import cupy
import numpy as np
from cupy.cuda import runtime

from stageline.common.arrays import Array
from stageline.pipeline.stages.cuda.stream import Command, CudaStream, address
from stageline.pipeline.stages.gpu.driver import Job, Region
from stageline.pipeline.stages.stage import Upcoming

_ALIGNMENT = 256


class CudaGraph:
    """Commands that were captured from the stream, library calls included. It is a command too."""

    def __init__(self, stream: CudaStream, commands: Sequence[Command]) -> None:
        self._stream, self._commands = stream.native, commands  # their modules and plans must last
        gc.disable()  # a destructor that frees device memory would invalidate the capture
        try:
            self._stream.begin_capture(mode=runtime.streamCaptureModeThreadLocal)
            try:
                for command in commands:
                    command()
            except BaseException:
                with suppress(runtime.CUDARuntimeError):  # only this makes the stream usable again
                    self._stream.end_capture()
                raise
            self._graph = self._stream.end_capture()
        finally:
            gc.enable()
        self._graph.upload(self._stream)

    def __call__(self) -> None:
        self._graph.launch(self._stream)


class Pinned:
    """Host memory that the GPU copies to and from by itself. Tensors lie in it side by side."""

    def __init__(self, size: int) -> None:
        self.size = max(size, _ALIGNMENT)
        self._memory = cupy.cuda.PinnedMemory(self.size)
        self.address: int = self._memory.ptr
        self._bytes = memoryview((ctypes.c_char * self.size).from_address(self.address))

    def write(self, arrays: Sequence[Array]) -> None:
        for array, view in zip(arrays, self._views(arrays), strict=True):
            view[...] = array

    def read(self, arrays: Sequence[Array]) -> None:
        for array, view in zip(arrays, self._views(arrays), strict=True):
            array[...] = view

    def _views(self, arrays: Sequence[Array]) -> Iterable[Array]:
        starts = _starts(array.nbytes for array in arrays)
        return map(
            lambda x, start: np.ndarray(x.shape, x.dtype, self._bytes, start), arrays, starts
        )


def _starts(sizes: Iterable[int]) -> list[int]:
    """The offsets of tensors that lie side by side, and then their end."""
    return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]


def _end(regions: Sequence[Region]) -> int:
    return _starts(region.size for region in regions)[-1]


def _scatter(stream: CudaStream, regions: Sequence[Region], block: int, pinned: bool) -> None:
    for region, start in zip(regions, _starts(r.size for r in regions), strict=False):
        stream.copy(address(region), block + start, region.size, "up" if pinned else "across")


def _gather(stream: CudaStream, regions: Sequence[Region], block: int) -> None:
    for region, start in zip(regions, _starts(r.size for r in regions), strict=False):
        stream.copy(block + start, address(region), region.size, "down")


class CopiesInside:
    """A runner that is one graph, copies included: the fewest calls, but nothing overlaps."""

    def __init__(self, stream: CudaStream, job: Job) -> None:
        self._stream = stream
        self._in, self._out = Pinned(_end(job.inputs)), Pinned(_end(job.outputs))
        upload = partial(_scatter, stream, job.inputs, self._in.address, pinned=True)
        download = partial(_gather, stream, job.outputs, self._out.address)
        self._graph = CudaGraph(stream, [upload, *job.commands, download])

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], upcoming: Upcoming | None = None
    ) -> float:
        started = time.monotonic()
        self._in.write(inputs)
        written = time.monotonic()
        try:
            self._graph()
        finally:
            self._stream.synchronize()
        computed = time.monotonic()
        self._out.read(outputs)
        return (written - started) + (time.monotonic() - computed)

    def close(self) -> None:
        del self._graph


class Staging:
    """Buffers that take a request's inputs to the device while the request before computes.

        slot --host--> pinned --side stream--> staging buffer --main stream--> the job's inputs

    The job's own inputs cannot be written so early: the request before is still using them.
    """

    def __init__(self, main: CudaStream, side: CudaStream) -> None:
        self.main, self._side = main, side
        self._in, self._out = Pinned(0), Pinned(0)
        self._buffer = cupy.cuda.Memory(self._in.size)
        self._waiting: Sequence[Array] | None = None

    def send(self, inputs: Sequence[Array]) -> None:
        self._waiting = None
        self._side.synchronize()  # it may still be reading the pinned memory
        if (size := _starts(array.nbytes for array in inputs)[-1]) > self._in.size:
            self._buffer, self._in = _grown(size, self._in.size)
        self._in.write(inputs)
        self._side.copy(self._buffer.ptr, self._in.address, size, "up")
        self._waiting = inputs

    def deliver(self, inputs: Sequence[Array], regions: Sequence[Region]) -> None:
        if inputs is not self._waiting:
            self.send(inputs)
        self._waiting = None
        self.main.wait_for(self._side)
        _scatter(self.main, regions, self._buffer.ptr, pinned=False)
        self._side.wait_for(self.main)  # the buffer is free again only after that

    def fetch(self, regions: Sequence[Region]) -> Pinned:
        if (size := _end(regions)) > self._out.size:
            self._out = Pinned(max(size, 2 * self._out.size))
        _gather(self.main, regions, self._out.address)
        return self._out


def _grown(size: int, before: int) -> tuple[cupy.cuda.Memory, Pinned]:
    size = max(size, 2 * before)
    try:
        return cupy.cuda.Memory(size), Pinned(size)
    except runtime.CUDARuntimeError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for the inputs: {error}") from error


class CopiesOutside:
    """A runner of kernels or of one graph, whose uploads overlap the run before."""

    def __init__(self, staging: Staging, job: Job, commands: Sequence[Command]) -> None:
        self._staging, self._job, self._commands = staging, job, commands

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], upcoming: Upcoming | None = None
    ) -> float:
        staging, started = self._staging, time.monotonic()
        try:
            staging.deliver(inputs, self._job.inputs)
            delivered = time.monotonic()
            for command in self._commands:
                command()
            results = staging.fetch(self._job.outputs)
            if upcoming:
                self._send_ahead(upcoming)
        finally:
            staging.main.synchronize()
        computed = time.monotonic()
        results.read(outputs)
        return (delivered - started) + (time.monotonic() - computed)

    def _send_ahead(self, upcoming: Upcoming) -> None:
        """This spins while the GPU computes, as CUDA's own wait would."""
        busy = self._staging.main.watch()
        while busy():
            if (inputs := upcoming()) is not None:
                with suppress(MemoryError):  # that is for the next request to find out
                    self._staging.send(inputs)
                return

    def close(self) -> None:
        self._commands = ()
