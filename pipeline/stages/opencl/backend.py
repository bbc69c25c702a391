"""OpenCL's devices, and its `Driver`. Nothing newer than OpenCL 1.2 is needed."""

import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pyopencl as cl

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.kernels.codegen import dialects
from stageline.pipeline.kernels.program import Launch
from stageline.pipeline.kernels.steps import Product
from stageline.pipeline.stages.gpu.driver import (
    Job,
    Memory,
    Module,
    Region,
    Unsuited,
    abandon,
    launch_each,
)
from stageline.pipeline.stages.opencl.command_buffer import CommandBuffers
from stageline.pipeline.stages.opencl.extension import (
    BoundKernel,
    Device,
    Event,
    Recorder,
    Recording,
)
from stageline.pipeline.stages.opencl.recordable_queue import RecordableQueues
from stageline.pipeline.stages.segments import SegmentedStage
from stageline.pipeline.stages.stage import DeviceInfo, Upcoming


def probe() -> list[DeviceInfo]:
    return [describe(device) for device in list_devices()]


def load(part: Part, placement: Placement) -> SegmentedStage:
    return SegmentedStage(part, placement, OpenClDriver(list_devices()[placement.device.index]))


def list_devices() -> list[Device]:
    """GPUs come first, so that `opencl` means the GPU even where a CPU driver is installed too."""
    devices: list[Device] = []
    with suppress(cl.Error):  # raised in place of an empty list
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    # llvmpipe ends a thread's loops after 65,535 turns with no error, so long sums would be wrong.
    devices = [each for each in devices if not each.name.startswith("llvmpipe")]
    if not devices:
        raise ConfigError(
            "no OpenCL driver offers a device; install your GPU's OpenCL driver, "
            "or one for the CPU, such as Debian's pocl-opencl-icd"
        )
    if recording := [each for each in devices if is_adreno(each) and RecordableQueues.of(each)]:
        # A board has one Adreno. Any other is the same GPU under Mesa, which cannot record.
        devices = [each for each in devices if each in recording or not is_adreno(each)]
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def is_adreno(device: Device) -> bool:
    # Drivers differ in which of these says so. Qualcomm is also the vendor of a board's CPU.
    words = f"{device.name} {device.version} {device.vendor}".lower()
    return bool(device.type & cl.device_type.GPU) and ("adreno" in words or "qualcomm" in words)


def describe(device: Device) -> DeviceInfo:
    replay = recorder.name if (recorder := _find_recorder(device)) else "bound"
    return DeviceInfo(device.name.strip(), replay, device.global_mem_size, device.driver_version)


def _find_recorder(device: Device) -> Recorder | None:
    return RecordableQueues.of(device) or CommandBuffers.of(device)


class OpenClDriver:
    """The `Driver` of one OpenCL device."""

    libraries: Collection[str] = ()

    def __init__(self, device: Device) -> None:
        self.info = describe(device)
        self.serial = device.type & ~cl.device_type.DEFAULT == cl.device_type.CPU
        self.prelude = dialects.OPENCL_SERIAL if self.serial else dialects.OPENCL
        self.builds_singly = is_adreno(device)  # some of its compilers crash on a large module
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        self.compiler = " ".join([device.platform.version, *self._options])
        self._device, self._context = device, cl.Context([device])
        self._recorder = _find_recorder(device)
        required = self._recorder.queue_properties if self._recorder else 0
        self.queue = cl.CommandQueue(self._context, device, properties=required)
        self._canary = Region(self.allocate(1), 0, 1)

    def check(self) -> None:
        with self.fatal():
            self.queue.finish()
            self.fill(self._canary, 0)
            cl.enqueue_copy(self.queue, np.empty(1, np.uint8), self._canary.memory)

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """End the worker on an error from calls that a working context takes: waits and copies.

        Each driver reports a lost context in its own way: through `clFinish`, through the event of
        the command that died, or only through the next copy.
        """
        try:
            yield
        except cl.Error as error:
            abandon(self.info, error)

    def allocate(self, size: int) -> Memory:
        memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        self.fill(Region(memory, 0, 1), 0)  # drivers find out only now that they have no room
        return memory

    def fill(self, region: Region, byte: int) -> None:
        if region.size:
            memory, offset, size = region
            cl.enqueue_fill_buffer(self.queue, memory, np.uint8(byte), offset, size).wait()

    def upload(self, region: Region, array: Array) -> None:
        with self.fatal():
            cl.enqueue_copy(self.queue, region.memory, array, dst_offset=region.offset)

    def compile(self, text: str) -> bytes:
        program = self._build(cl.Program(self._context, text))
        return bytes(program.get_info(cl.program_info.BINARIES)[0])

    def load(self, binary: bytes) -> Module:
        return self._build(cl.Program(self._context, [self._device], [binary]))

    def bind(
        self, module: Module, launch: Launch, arguments: Sequence[Region | np.generic]
    ) -> BoundKernel:
        # Each launch gets a kernel object of its own, whose arguments never change: PoCL reads
        # them again at every replay.
        kernel = cl.Kernel(module, launch.kernel.name)
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if self._device.platform.name == "rusticl":  # Mesa 22 says 32 of every kernel
            most = self._device.max_work_group_size
        if launch.threads > most:
            raise Unsuited(
                f"{self.info.name} runs {most} threads of a kernel, not {launch.threads}"
            )
        values: list[object] = []
        for each in arguments:
            values += [each.memory, np.int64(each.offset)] if isinstance(each, Region) else [each]
        for position, value in enumerate(values):
            kernel.set_arg(position, value)
        return BoundKernel(kernel, launch.groups * launch.threads, launch.threads)

    def bind_library(self, product: Product, a: Region, b: Region, out: Region) -> BoundKernel:
        raise Unsuited("OpenCL stages use no library")

    def launcher(self, job: Job) -> "OpenClRunner":
        def launch(bound: BoundKernel) -> Event:
            kernel, size, threads = bound
            return cl.enqueue_nd_range_kernel(self.queue, kernel, (size,), (threads,))

        loop = partial(launch_each, job.commands, launch)
        return OpenClRunner(self, job, Recording(loop, close=lambda: None))

    def recorders(self, job: Job) -> dict[str, Callable[[], "OpenClRunner"]]:
        if not self._recorder:
            return {}
        return {self._recorder.name: partial(self._record, self._recorder, job)}

    def _record(self, recorder: Recorder, job: Job) -> "OpenClRunner":
        return OpenClRunner(self, job, recorder.record(self.queue, job.commands))

    def _build(self, program: Module) -> Module:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(self._options, cache_dir=False)


class OpenClRunner:
    """A `Runner` that copies, replays and waits on the driver's one queue."""

    def __init__(self, driver: OpenClDriver, job: Job, recording: Recording) -> None:
        self._driver, self._job, self._recording = driver, job, recording

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], upcoming: Upcoming | None = None
    ) -> float:
        driver, started = self._driver, time.monotonic()
        for region, array in zip(self._job.inputs, inputs, strict=True):
            if region.size:
                driver.upload(region, array)
        uploaded = time.monotonic()
        try:
            events = self._recording.replay()
        except Exception:
            driver.check()  # this also waits for what was launched
            raise
        with driver.fatal():
            driver.queue.finish()
            if events:  # after a kernel has died, its outputs hold an earlier request's values
                cl.wait_for_events(events)
            computed = time.monotonic()
            for region, array in zip(self._job.outputs, outputs, strict=True):
                if region.size:
                    cl.enqueue_copy(driver.queue, array, region.memory, src_offset=region.offset)
        return (uploaded - started) + (time.monotonic() - computed)

    def close(self) -> None:
        self._recording.close()
