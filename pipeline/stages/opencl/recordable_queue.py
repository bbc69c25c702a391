"""`cl_qcom_recordable_queues`, which Adreno has in place of command buffers.

Kernels are launched on a special queue, which records them and runs nothing. It takes no other
command and gives no event. An ordinary queue replays the recording.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import CFUNCTYPE, c_int32, c_size_t, c_uint32, c_void_p
from functools import partial
from typing import Any, Self

import pyopencl as cl

from stageline.pipeline.stages.opencl.extension import (
    BoundKernel,
    Device,
    Event,
    Functions,
    Recording,
    query,
)

_EXTENSION = "cl_qcom_recordable_queues"
_RECORDABLE = 1 << 30  # a queue's property, which allows no other beside it
_MAX_LAUNCHES = 0x41DE  # the query for how many one recording holds
_LIBRARIES = "libOpenCL_adreno.so.1", "libOpenCL.so"

_p, _u, _z, _status = c_void_p, c_uint32, c_size_t, c_int32
_SIGNATURES = {
    "clNewRecordingQCOM": CFUNCTYPE(_p, _p, _p),
    "clEnqueueNDRangeKernel": CFUNCTYPE(_status, _p, _p, _u, _p, _p, _p, _u, _p, _p),
    "clEndRecordingQCOM": CFUNCTYPE(_status, _p),
    "clEnqueueRecordingQCOM": CFUNCTYPE(_status, _p, _p, *[_z, _p] * 4, _u, _p, _p),
    "clReleaseRecordingQCOM": CFUNCTYPE(_status, _p),
}
_NO_UPDATES = (0, None) * 4  # a replay changes no arguments, offsets, global or local sizes
_NO_EVENTS = 0, None, None


class RecordableQueues:
    """The `Recorder` that Qualcomm's extension provides."""

    name = "qcom_recording"
    queue_properties = 0

    def __init__(self, functions: Functions, limit: int) -> None:
        self._functions, self._limit = functions, limit
        self._queue: Any = None  # one for all recordings, which it has to outlive

    @classmethod
    def of(cls, device: Device) -> Self | None:
        if _EXTENSION not in device.extensions.split():
            return None
        functions = Functions.find(device, _SIGNATURES, _LIBRARIES)
        limit = query(device, _MAX_LAUNCHES, c_uint32)
        return cls(functions, limit) if functions and limit else None

    def record(self, queue: Any, launches: Sequence[BoundKernel]) -> Recording:
        self._queue = self._queue or cl.CommandQueue(queue.context, queue.device, _RECORDABLE)
        call, recordable = self._functions.call, self._queue.int_ptr
        recordings: list[int] = []

        def replay() -> list[Event]:
            enqueue = partial(self._functions.enqueue, "clEnqueueRecordingQCOM", queue.int_ptr)
            return [event for each in recordings for event in enqueue(each, *_NO_UPDATES)]

        with ExitStack() as stack:
            for start in range(0, len(launches), self._limit):
                recordings.append(self._functions.create("clNewRecordingQCOM", recordable))
                stack.callback(call, "clReleaseRecordingQCOM", recordings[-1])
                try:
                    for launch in launches[start : start + self._limit]:
                        call("clEnqueueNDRangeKernel", recordable, *launch.arguments, *_NO_EVENTS)
                finally:
                    call("clEndRecordingQCOM", recordings[-1])
            return Recording(replay, stack.pop_all().close)
