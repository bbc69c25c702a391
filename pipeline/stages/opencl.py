"""The OpenCL back end, through PyOpenCL."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from stageline.pipeline.kernels.source import ENTRY, OPENCL_PRELUDE
from stageline.pipeline.plan import Part, Placement
from stageline.pipeline.stages.command_buffer import BoundKernel, CommandBuffers
from stageline.pipeline.stages.device import DeviceStage, Kernel, Memory, Pointer, Recording
from stageline.pipeline.stages.stage import DeviceInfo
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

Device = Any


def probe() -> list[DeviceInfo]:
    return [describe(device) for device in list_devices()]


def load(part: Part, placement: Placement) -> DeviceStage:
    return DeviceStage(part, placement, OpenClDriver(list_devices()[placement.device.index]))


def list_devices() -> list[Device]:
    """GPUs come first, so that `opencl` means the GPU even where a CPU driver is installed too."""
    devices: list[Device] = []
    with suppress(cl.Error):  # raised in place of an empty list
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    if not devices:
        raise ConfigError(
            "no OpenCL driver offers a device; install your GPU's OpenCL driver, "
            "or one for the CPU, such as Debian's pocl-opencl-icd"
        )
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def describe(device: Device) -> DeviceInfo:
    replay = "command_buffer" if CommandBuffers.of(device) else "bound"
    return DeviceInfo(device.name.strip(), replay, device.global_mem_size, device.driver_version)


class OpenClDriver:
    def __init__(self, device: Device) -> None:
        self.info = describe(device)
        self._context = cl.Context([device])
        self._command_buffers = CommandBuffers.of(device)
        required = self._command_buffers.queue_properties if self._command_buffers else 0
        self._queue = cl.CommandQueue(self._context, device, properties=required)

    def allocate(self, size: int) -> Memory:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def upload(self, target: Pointer, array: Array) -> None:
        cl.enqueue_copy(self._queue, target.memory, array, dst_offset=target.offset)

    def download(self, array: Array, source: Pointer) -> None:
        cl.enqueue_copy(self._queue, array, source.memory, src_offset=source.offset)

    def compile(self, source: str) -> Kernel:
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                return cl.Program(self._context, OPENCL_PRELUDE + source).build()
        except cl.Error as error:
            driver = f"{self.info.name} (driver {self.info.driver})"
            raise ConfigError(f"a kernel does not build on {driver}: {error}") from error

    def bind(
        self, kernel: Kernel, groups: int, threads: int, arguments: Sequence[Pointer | np.generic]
    ) -> BoundKernel:
        # Each launch gets a kernel object of its own, whose arguments never change: PoCL reads
        # them again at every replay.
        own = cl.Kernel(kernel, ENTRY)
        values: list[object] = []
        for argument in arguments:
            if isinstance(argument, Pointer):
                values += [argument.memory, np.int64(argument.offset)]
            else:
                values.append(argument)
        for position, value in enumerate(values):
            own.set_arg(position, value)
        return BoundKernel(own, groups * threads, threads)

    def launch(self, launches: Sequence[BoundKernel]) -> None:
        for kernel, size, threads in launches:
            cl.enqueue_nd_range_kernel(self._queue, kernel, (size,), (threads,))

    def record(self, launches: Sequence[BoundKernel]) -> Recording | None:
        extension = self._command_buffers
        return extension.record(self._queue, launches) if extension else None

    def synchronize(self) -> None:
        self._queue.finish()
