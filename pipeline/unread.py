"""The bound on results of `run` that nobody has fetched yet."""

import threading

from stageline.pipeline.runtime.request import Request
from stageline.proto.result import Result
from stageline.proto.waiting import Bell

_OVERHEAD = 1024  # counted for every result, so that tiny ones and errors are bounded too


class Unread:
    """Bytes held, against a limit. One session's account also counts towards its `parent`."""

    def __init__(self, limit: int, parent: "Unread | None" = None) -> None:
        self.held = 0
        self.freed: Bell = parent.freed if parent else Bell()
        self._limit = limit
        self._parent = parent
        self._lock = threading.Lock()

    def has_room(self) -> bool:
        return self.held < self._limit and (self._parent is None or self._parent.has_room())

    def add(self, request: Request) -> None:
        self._change(_size(request))

    def remove(self, request: Request) -> None:
        self._change(-_size(request))
        self.freed.ring()

    def _change(self, size: int) -> None:
        with self._lock:
            self.held += size
        if self._parent:
            self._parent._change(size)


def _size(request: Request) -> int:
    size = _OVERHEAD
    for array in request.answer if isinstance(request.answer, Result) else ():
        size += array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)
    return size
