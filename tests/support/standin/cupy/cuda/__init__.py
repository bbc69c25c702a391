"""Work is done only when someone waits for it, so a missing wait gives a wrong result."""

import ctypes
import tempfile
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np

from cupy.cuda import nvrtc

__all__ = ["nvrtc", "runtime"]

MEMORY = 1 << 30


class CUDARuntimeError(RuntimeError):
    """An error of the runtime."""


class Device:
    """The one GPU."""

    compute_capability = "90"

    def __init__(self, index):
        assert index == 0

    def use(self):
        pass


class Memory:
    """A block of device memory, which is the host's."""

    def __init__(self, size):
        if size > MEMORY:
            raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        self._bytes = np.full(size + 256, 0xFF, np.uint8)  # cudaMalloc does not clear
        self.ptr = self._bytes.ctypes.data + -self._bytes.ctypes.data % 256


PinnedMemory = Memory


class Module:
    """A loaded binary."""

    def load(self, binary):
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary)
            file.flush()
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        threads, size = (ctypes.c_int * 2).in_dll(self._library, f"{name}_needs")

        def launch(grid, block, arguments, *, stream):
            # CuPy would take a Python number for 64 bits, and a grid of 0 for 1, and say nothing.
            assert all(isinstance(each, np.generic) for each in arguments) and grid[0] > 0
            assert (block, sum(each.nbytes for each in arguments)) == ((threads,), size)
            packed = b"".join(each.tobytes().ljust(8, b"\0") for each in arguments)
            stream.enqueue(partial(self._library[f"{name}_launch"], *grid, packed))

        return launch


_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
streams = {}


class Stream:
    """A queue of work."""

    def __init__(self, *, non_blocking):
        self.queued = deque()
        self._captured = None
        # To a library in C, the stream is a function that queues a function and its argument.
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._from_c = kind(lambda work, argument: self.enqueue(partial(_Work(work), argument)))
        self.ptr = ctypes.cast(self._from_c, ctypes.c_void_p).value
        streams[self.ptr] = self

    def enqueue(self, work):
        (self.queued if self._captured is None else self._captured).append(work)

    def synchronize(self, until=None):
        assert self._captured is None, "waiting invalidates a capture"
        while until in self.queued if until else self.queued:
            self.queued.popleft()()

    def wait_event(self, event):
        self.enqueue(partial(event.stream.synchronize, event.mark))

    def begin_capture(self, *, mode):
        self._captured = []

    def end_capture(self):
        work, self._captured = self._captured, None
        return SimpleNamespace(upload=id, launch=lambda stream: stream.queued.extend(work))


class Event:
    """A point in a stream."""

    def __init__(self, *, disable_timing):
        self.ptr = self

    def record(self, stream):
        self.stream, self.mark = stream, lambda: None
        stream.enqueue(self.mark)


def _query(event):
    """The GPU gets one step further each time that it is asked."""
    if event.mark not in event.stream.queued:
        return 0
    event.stream.queued.popleft()()
    return 600


def _queued(function):
    return lambda to, what, size, *rest: streams[rest[-1]].enqueue(
        partial(function, to, what, size)
    )


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda index: {"name": b"stand-in", "totalGlobalMem": MEMORY},
    driverGetVersion=lambda: 0,
    eventQuery=_query,
    memcpyAsync=_queued(ctypes.memmove),
    memsetAsync=_queued(ctypes.memset),
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    memcpyDeviceToDevice=3,
    streamCaptureModeThreadLocal=1,
)
