"""CUDA's devices, and its `Driver`. A command is a function that puts its work on the stream."""

import logging
import operator
from collections.abc import Callable, Sequence
from functools import partial

import cupy
import numpy as np
from cupy.cuda import runtime

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, extra
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.kernels.codegen import dialects
from stageline.pipeline.kernels.program import Launch
from stageline.pipeline.kernels.steps import Product
from stageline.pipeline.stages.cuda import nvrtc
from stageline.pipeline.stages.cuda.cublas import Cublas
from stageline.pipeline.stages.cuda.cudnn import Cudnn
from stageline.pipeline.stages.cuda.runners import CopiesInside, CopiesOutside, CudaGraph, Staging
from stageline.pipeline.stages.cuda.stream import Command, CudaStream, address
from stageline.pipeline.stages.gpu.driver import Job, Memory, Module, Region, Runner, launch_each
from stageline.pipeline.stages.segments import SegmentedStage
from stageline.pipeline.stages.stage import DeviceInfo

# Past this, an upload takes longer than the calls that a graph would save, and is worth hiding.
_MAX_BYTES_IN_A_GRAPH = 1 << 20
_WORKSPACE_BYTES = 32 << 20
_OLDEST_FOR_CUDA_12 = 50

log = logging.getLogger(__name__)


def probe() -> list[DeviceInfo]:
    try:
        devices = [_describe(index) for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise ConfigError(
            f"CUDA finds no GPU ({error}); install NVIDIA's driver, or check CUDA_VISIBLE_DEVICES"
        ) from error
    obstacles = [_obstacle(index) for index in range(len(devices))]
    if obstacles and all(obstacles):
        raise ConfigError(obstacles[0])
    return devices  # a useless one beside others keeps its index, and is refused when it is loaded


def load(part: Part, placement: Placement) -> SegmentedStage:
    if obstacle := _obstacle(placement.device.index):
        raise ConfigError(obstacle)
    return SegmentedStage(part, placement, CudaDriver(placement))


def _describe(index: int) -> DeviceInfo:
    found = runtime.getDeviceProperties(index)
    driver = f"{runtime.driverGetVersion()} with CuPy {cupy.__version__}"
    return DeviceInfo(found["name"].decode(), "cuda_graph", found["totalGlobalMem"], driver)


def _obstacle(index: int) -> str | None:
    """Why NVRTC cannot compile for this GPU. The driver's version does not tell."""
    architecture, known = int(cupy.cuda.Device(index).compute_capability), nvrtc.architectures()
    if architecture in known:
        return None
    problem = f"{nvrtc.version()} cannot compile for {_describe(index).name} (sm_{architecture})"
    if architecture < _OLDEST_FOR_CUDA_12:
        return f"{problem}; use `device: opencl` for so old a GPU"
    if architecture < min(known):
        return f"{problem}; in a new environment, install {extra('cuda12')}"
    return f"{problem}; in a new environment, install {extra('cuda13')}"


class CudaDriver:
    """The `Driver` of one CUDA device."""

    prelude = dialects.CUDA
    serial = builds_singly = False

    def __init__(self, placement: Placement) -> None:
        device = cupy.cuda.Device(placement.device.index)
        device.use()
        self.info = _describe(placement.device.index)
        self._architecture = f"sm_{device.compute_capability}"
        self.compiler = f"{nvrtc.version()} for {self._architecture}"
        self._stream = CudaStream(self.info)
        self._staging = Staging(self._stream, CudaStream(self.info))
        workspace = Region(self.allocate(_WORKSPACE_BYTES), 0, _WORKSPACE_BYTES)
        self.libraries: dict[str, Cublas | Cudnn] = {}
        for kind, library in ("matrices", Cublas), ("convolutions", Cudnn):
            try:
                self.libraries[kind] = library(self._stream, workspace, placement.precision)
            except Exception as error:  # it is not installed, or not for this GPU
                log.warning(
                    "%s multiplies %s without its library: %s", placement.device, kind, error
                )

    def check(self) -> None:
        self._stream.synchronize()

    def allocate(self, size: int) -> Memory:
        return cupy.cuda.Memory(size)

    def fill(self, region: Region, byte: int) -> None:
        runtime.memsetAsync(address(region), byte, region.size, self._stream.pointer)

    def upload(self, region: Region, array: Array) -> None:
        self._stream.copy(address(region), array.ctypes.data, region.size, "up")
        self._stream.synchronize()

    def compile(self, text: str) -> bytes:
        return nvrtc.compile_for(self._architecture, text)

    def load(self, binary: bytes) -> Module:
        module = cupy.cuda.Module()
        module.load(binary)
        return module

    def bind(
        self, module: Module, launch: Launch, arguments: Sequence[Region | np.generic]
    ) -> Command:
        values: list[np.generic] = []
        for each in arguments:
            values += (
                [np.uint64(address(each)), np.int64(0)] if isinstance(each, Region) else [each]
            )
        kernel = module.get_function(launch.kernel.name)
        grid, block = (launch.groups,), (launch.threads,)
        return partial(kernel, grid, block, tuple(values), stream=self._stream.native)

    def bind_library(self, product: Product, a: Region, b: Region, out: Region) -> Command:
        assert product.library
        return self.libraries[product.library].bind(product, *map(address, (a, b, out)))

    def launcher(self, job: Job) -> Runner:
        launch = partial(launch_each, job.commands, operator.call)
        return CopiesOutside(self._staging, job, [launch])

    def recorders(self, job: Job) -> dict[str, Callable[[], Runner]]:
        ways: dict[str, Callable[[], Runner]] = {
            "graph of kernels": lambda: CopiesOutside(
                self._staging, job, [CudaGraph(self._stream, job.commands)]
            )
        }
        if sum(region.size for region in [*job.inputs, *job.outputs]) <= _MAX_BYTES_IN_A_GRAPH:
            ways["graph with copies"] = partial(CopiesInside, self._stream, job)
        return ways
