"""`cl_khr_command_buffer`, which PyOpenCL does not wrap.

The extension is provisional. The calls used here have the same binary signature in revisions
0.9.0 to 0.9.8, as long as only kernels are recorded. Other revisions are not used.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, Self

import pyopencl as cl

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


class BoundKernel(NamedTuple):
    kernel: Any
    size: int
    threads: int


class CommandBuffers:
    """The extension, on one device."""

    def __init__(self, functions: dict[str, Callable[..., Any]], queue_properties: int) -> None:
        self._functions = functions
        self.queue_properties = queue_properties

    @classmethod
    def of(cls, device: Any) -> Self | None:
        if _revision(device) not in _REVISIONS:
            return None
        loader = ctypes.CDLL(cl._cl.__file__)  # the ICD loader that PyOpenCL itself is linked to
        find = CFUNCTYPE(_p, _p, c_char_p)(("clGetExtensionFunctionAddressForPlatform", loader))
        addresses = {name: find(device.platform.int_ptr, name.encode()) for name in _SIGNATURES}
        if not all(addresses.values()):
            return None
        query = CFUNCTYPE(_status, _p, _u, c_size_t, _p, _p)(("clGetDeviceInfo", loader))
        required = c_uint64()
        query(device.int_ptr, _REQUIRED_QUEUE_PROPERTIES, 8, byref(required), None)
        if required.value & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            return None  # launches rely on running in order
        functions = {name: _SIGNATURES[name](address) for name, address in addresses.items()}
        return cls(dict(functions), required.value)

    def record(self, queue: Any, launches: Sequence[BoundKernel]) -> "CommandBuffer":
        status = c_int32()
        create = self._functions["clCreateCommandBufferKHR"]
        handle = create(1, byref(c_void_p(queue.int_ptr)), None, byref(status))
        _check("clCreateCommandBufferKHR", status.value)
        buffer = CommandBuffer(self, handle)
        try:
            for kernel, size, threads in launches:
                work = 1, None, byref(c_size_t(size)), byref(c_size_t(threads))
                order = 0, None, None  # no sync points: the queue is in order
                arguments = handle, None, None, kernel.int_ptr, *work, *order, None
                self.call("clCommandNDRangeKernelKHR", *arguments)
            self.call("clFinalizeCommandBufferKHR", handle)
        except BaseException:
            buffer.close()
            raise
        return buffer

    def call(self, name: str, *arguments: object) -> None:
        _check(name, self._functions[name](*arguments))


class CommandBuffer:
    def __init__(self, extension: CommandBuffers, handle: int) -> None:
        self._extension = extension
        self._handle = handle

    def replay(self) -> None:
        self._extension.call("clEnqueueCommandBufferKHR", 0, None, self._handle, 0, None, None)

    def close(self) -> None:
        self._extension.call("clReleaseCommandBufferKHR", self._handle)


def _revision(device: Any) -> int | None:
    if _EXTENSION not in device.extensions.split():
        return None
    try:
        extensions = device.get_info(cl.device_info.EXTENSIONS_WITH_VERSION)
    except cl.Error:  # before OpenCL 3.0
        return None
    return next((each.version for each in extensions if each.name == _EXTENSION), None)


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"{name} failed with status {status}")
