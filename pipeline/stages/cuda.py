"""The CUDA back end, through CuPy. Recordings are CUDA graphs, made by stream capture."""

import gc
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from stageline.pipeline.kernels.source import CUDA_PRELUDE, ENTRY
from stageline.pipeline.plan import Part, Placement
from stageline.pipeline.stages.device import DeviceStage, Kernel, Memory, Pointer
from stageline.pipeline.stages.stage import DeviceInfo
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

log = logging.getLogger(__name__)


def probe() -> list[DeviceInfo]:
    try:
        devices = [_describe(index) for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise ConfigError(
            f"CUDA finds no GPU ({error}); install NVIDIA's driver, or check CUDA_VISIBLE_DEVICES"
        ) from error
    return devices


def load(part: Part, placement: Placement) -> DeviceStage:
    return DeviceStage(part, placement, CudaDriver(placement.device.index))


def _describe(index: int) -> DeviceInfo:
    found = runtime.getDeviceProperties(index)
    driver = f"{runtime.driverGetVersion()} with CuPy {cupy.__version__}"
    return DeviceInfo(found["name"].decode(), "cuda_graph", found["totalGlobalMem"], driver)


class BoundKernel(NamedTuple):
    kernel: Kernel
    grid: tuple[int]
    block: tuple[int]
    arguments: tuple[np.generic, ...]


class CudaGraph:
    def __init__(self, graph: Any, stream: Any) -> None:
        self._graph = graph
        self._stream = stream
        graph.upload(stream)

    def replay(self) -> None:
        self._graph.launch(self._stream)

    def close(self) -> None:
        del self._graph


class CudaDriver:
    def __init__(self, index: int) -> None:
        cupy.cuda.Device(index).use()
        self.info = _describe(index)
        self._stream = cupy.cuda.Stream(non_blocking=True)  # the default one cannot capture

    def allocate(self, size: int) -> Memory:
        return cupy.cuda.Memory(size)

    def upload(self, target: Pointer, array: Array) -> None:
        address = target.memory.ptr + target.offset
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def download(self, array: Array, source: Pointer) -> None:
        address = source.memory.ptr + source.offset
        self._copy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def compile(self, source: str) -> Kernel:
        try:
            return cupy.RawModule(code=CUDA_PRELUDE + source).get_function(ENTRY)
        except Exception as error:  # the compiler's, the driver's, or NVRTC is missing
            raise ConfigError(f"a kernel does not build on {self.info.name}: {error}") from error

    def bind(
        self, kernel: Kernel, groups: int, threads: int, arguments: Sequence[Pointer | np.generic]
    ) -> BoundKernel:
        values: list[np.generic] = []
        for argument in arguments:
            if isinstance(argument, Pointer):
                values += [np.uint64(argument.memory.ptr), np.int64(argument.offset)]
            else:
                values.append(argument)
        return BoundKernel(kernel, (groups,), (threads,), tuple(values))

    def launch(self, launches: Sequence[BoundKernel]) -> None:
        with self._stream:
            for kernel, grid, block, arguments in launches:
                kernel(grid, block, arguments)

    def record(self, launches: Sequence[BoundKernel]) -> CudaGraph:
        gc.disable()  # a destructor that frees device memory would invalidate the capture
        try:
            self._stream.begin_capture(mode=runtime.streamCaptureModeThreadLocal)
            try:
                self.launch(launches)
            except BaseException:
                with suppress(runtime.CUDARuntimeError):  # only this makes the stream usable again
                    self._stream.end_capture()
                raise
            return CudaGraph(self._stream.end_capture(), self._stream)
        finally:
            gc.enable()

    def synchronize(self) -> None:
        try:
            self._stream.synchronize()
        except runtime.CUDARuntimeError as error:
            # A kernel's fault leaves the context unusable for good. Dying tells the engine so.
            log.error("%s has failed: %s", self.info.name, error)
            os._exit(1)

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        runtime.memcpyAsync(target, source, size, direction, self._stream.ptr)
        self.synchronize()
