import ctypes
from types import SimpleNamespace


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, index):
        assert index == 0

    def use(self):
        pass


class Memory:
    def __init__(self, size):
        self._bytes = ctypes.create_string_buffer(b"\xff" * size)  # cudaMalloc does not clear
        self.ptr = ctypes.addressof(self._bytes)


class Stream:
    """Work is done only when someone waits for it, so a missing wait gives a wrong result."""

    current = None

    def __init__(self, *, non_blocking):
        self.ptr = self
        self._queued = []
        self._captured = None

    def __enter__(self):
        Stream.current = self

    def __exit__(self, *_):
        Stream.current = None

    def enqueue(self, work):
        (self._queued if self._captured is None else self._captured).append(work)

    def synchronize(self):
        assert self._captured is None, "waiting invalidates a capture"
        while self._queued:
            self._queued.pop(0)()

    def begin_capture(self, *, mode):
        self._captured = []

    def end_capture(self):
        graph, self._captured = Graph(self._captured), None
        return graph


class Graph:
    def __init__(self, work):
        self._work = work

    def upload(self, stream):
        pass

    def launch(self, stream):
        for work in self._work:
            stream.enqueue(work)


def _copy(target, source, size, kind, stream):
    stream.enqueue(lambda: ctypes.memmove(target, source, size))


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda index: {"name": b"stand-in", "totalGlobalMem": 1 << 32},
    driverGetVersion=lambda: 0,
    memcpyAsync=_copy,
    memcpyDeviceToHost=2,
    memcpyHostToDevice=1,
    streamCaptureModeThreadLocal=1,
)
