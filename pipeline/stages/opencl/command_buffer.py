"""`cl_khr_command_buffer`.

The extension is provisional. The calls used here have the same binary signature in revisions
0.9.0 to 0.9.8, as long as only kernels are recorded. Other revisions are not used.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import CFUNCTYPE, byref, c_int32, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import Any, Self

import pyopencl as cl

from stageline.pipeline.stages.opencl.extension import (
    BoundKernel,
    Device,
    Functions,
    Recording,
    query,
)

_EXTENSION = "cl_khr_command_buffer"
_REVISIONS = range(0x9000, 0x9009)
_REQUIRED_QUEUE_PROPERTIES = 0x12AA

_p, _u, _status = c_void_p, c_uint32, c_int32
_SIGNATURES = {
    "clCreateCommandBufferKHR": CFUNCTYPE(_p, _u, _p, _p, _p),
    "clCommandNDRangeKernelKHR": CFUNCTYPE(_status, _p, _p, _p, _p, _u, _p, _p, _p, _u, _p, _p, _p),
    "clFinalizeCommandBufferKHR": CFUNCTYPE(_status, _p),
    "clEnqueueCommandBufferKHR": CFUNCTYPE(_status, _u, _p, _p, _u, _p, _p),
    "clReleaseCommandBufferKHR": CFUNCTYPE(_status, _p),
}


class CommandBuffers:
    """The `Recorder` that Khronos's extension provides."""

    name = "command_buffer"

    def __init__(self, functions: Functions, queue_properties: int) -> None:
        self._functions = functions
        self.queue_properties = queue_properties

    @classmethod
    def of(cls, device: Device) -> Self | None:
        if _revision(device) not in _REVISIONS:
            return None
        required = query(device, _REQUIRED_QUEUE_PROPERTIES, c_uint64)
        if required & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            return None  # launches rely on running in order
        functions = Functions.find(device, _SIGNATURES)
        return cls(functions, required) if functions else None

    def record(self, queue: Any, launches: Sequence[BoundKernel]) -> Recording:
        call, queues = self._functions.call, byref(c_void_p(queue.int_ptr))
        with ExitStack() as stack:
            buffer = self._functions.create("clCreateCommandBufferKHR", 1, queues, None)
            stack.callback(call, "clReleaseCommandBufferKHR", buffer)
            for launch in launches:
                order = 0, None, None  # no sync points: the queue is in order
                call(
                    "clCommandNDRangeKernelKHR", buffer, None, None, *launch.arguments, *order, None
                )
            call("clFinalizeCommandBufferKHR", buffer)
            replay = partial(self._functions.enqueue, "clEnqueueCommandBufferKHR", 0, None, buffer)
            return Recording(replay, stack.pop_all().close)


def _revision(device: Device) -> int | None:
    if _EXTENSION not in device.extensions.split():
        return None
    try:
        extensions = device.get_info(cl.device_info.EXTENSIONS_WITH_VERSION)
    except cl.Error:  # before OpenCL 3.0
        return None
    return next((each.version for each in extensions if each.name == _EXTENSION), None)
