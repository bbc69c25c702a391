"""A CUDA stream: work is queued on it, and runs in order."""

from collections.abc import Callable
from typing import Literal

import cupy
from cupy.cuda import runtime

from stageline.pipeline.stages.gpu.driver import Region, abandon
from stageline.pipeline.stages.stage import DeviceInfo

Command = Callable[[], object]

_PENDING = 600  # cudaErrorNotReady
_DIRECTIONS = {
    "up": runtime.memcpyHostToDevice,
    "down": runtime.memcpyDeviceToHost,
    "across": runtime.memcpyDeviceToDevice,
}


def address(region: Region) -> int:
    return int(region.memory.ptr) + region.offset


class CudaStream:
    """A CuPy stream, whose failure ends the worker."""

    def __init__(self, device: DeviceInfo) -> None:
        self._device = device
        self.native = cupy.cuda.Stream(non_blocking=True)  # the default one cannot capture
        self.pointer: int = self.native.ptr
        self._mark = cupy.cuda.Event(disable_timing=True)

    def copy(self, to: int, of: int, size: int, direction: Literal["up", "down", "across"]) -> None:
        if size:
            runtime.memcpyAsync(to, of, size, _DIRECTIONS[direction], self.pointer)

    def wait_for(self, other: "CudaStream") -> None:
        """What is queued here from now on starts after what is queued there so far."""
        other._mark.record(other.native)
        self.native.wait_event(other._mark)

    def watch(self) -> Callable[[], bool]:
        """Tells whether what is queued so far is still running, until `wait_for` this stream."""
        self._mark.record(self.native)
        return lambda: runtime.eventQuery(self._mark.ptr) == _PENDING

    def synchronize(self) -> None:
        try:
            self.native.synchronize()
        except runtime.CUDARuntimeError as error:
            abandon(self._device, error)
