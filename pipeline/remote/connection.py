"""A socket that carries frames both ways: between a pipeline and a worker, or two workers."""

import io
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stageline.common.arrays import STRINGS, Array, unpack_strings
from stageline.pipeline.remote.frames import (
    DATA,
    GOODBYE,
    HEARTBEAT,
    Buffer,
    Frame,
    Incoming,
    Stored,
    decode,
)
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.tls import Tls

SILENCE = 20.0  # seconds after which the other end counts as gone; both ends need the same

_BEATS = 4  # heartbeats in that time
_SMALL = 64 << 10  # this much is read ahead, and is cheaper to join than to write in parts
_QUICK, _QUICK_SEALED = 768 << 10, 192 << 10  # what a caller writes in about 0.1 ms
_MAX_PARTS = 1024  # Linux's IOV_MAX
_PIECE = 256 << 10  # what is encrypted or decrypted at once
_MAX_REASON = 2000
# Plain numbers, since combining the enums takes a microsecond.
_BLOCKING = int(socket.MSG_NOSIGNAL)
_AT_ONCE = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_ALL = int(socket.MSG_WAITALL)

Wanted = Callable[[], bool]


class Connection:
    """One end of a link, over a socket on which the handshake is done.

    Any thread sends and closes. One receives, and learns from Broken why the connection ended.
    A thread of its own writes what cannot be written at once, and heartbeats. It also closes the
    socket, since it alone can wait until nobody else uses it.
    """

    def __init__(self, sock: socket.socket, tls: Tls | None, name: str) -> None:
        self.name = name  # of both ends
        self._socket, self._tls = sock, tls
        self._at_once = _QUICK_SEALED if tls else _QUICK
        self._beat = SILENCE / _BEATS
        self._source = _Source(sock, tls, self._beat)
        self._reader = io.BufferedReader(self._source, _SMALL)
        self._unread: Sequence[Stored] = ()
        self._queue: queue.SimpleQueue[tuple[list[Buffer], Wanted] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # for what follows, and for all writes but the thread's
        self._queued = 0  # lists that are not yet written; while there are any, only it writes
        self._rest: list[Buffer] = []  # of a write that did not fit, already sealed
        self._written_at = time.monotonic()
        self._writable = True
        self._cause = ""  # of its end
        threading.Thread(target=self._write_queued, name="stageline-link", daemon=True).start()

    def send(self, *frames: Frame, wanted: Wanted = lambda: True) -> None:
        """Never blocks or raises. The tensors must stay as they are until they have arrived.

        Frames that have to wait are dropped, unless they are still `wanted` at their turn.
        """
        try:
            with self._lock:
                self._write(*frames, wanted=wanted)
        except (ValueError, TypeError) as error:
            self.close(f"a frame cannot be sent: {error}")

    def receive(self) -> Incoming:
        """Wait for a frame. Its tensors are then taken with `read_into`, `read` or `skip`."""
        if self._unread:
            self.skip()
        try:
            while not self._cause:
                kind, header, tensors = decode(self._reader.read)
                if kind == DATA:
                    self._unread = tensors
                    return Incoming(header, [*tensors])
                if kind == GOODBYE:
                    reason = header[:_MAX_REASON].decode(errors="replace")
                    self.close("the other end closed it" + (reason and f": {reason}"))
        except (OSError, ValueError) as error:
            raise self._broken(error) from error
        raise self._broken()

    def read_into(self, buffers: Iterable[Array | memoryview]) -> None:
        """Fill a writable, C-contiguous buffer of the right size for each tensor."""
        tensors, self._unread = self._unread, ()
        try:
            for buffer, tensor in zip(buffers, tensors, strict=True):
                if buffer.nbytes != tensor.nbytes:
                    raise ValueError(f"{tensor.nbytes:,} bytes came for {buffer.nbytes:,}")
                self._reader.readinto(buffer)  # type: ignore[arg-type, unused-ignore]
        except (OSError, ValueError) as error:
            raise self._broken(error) from error

    def read(self) -> list[Array]:
        tensors = self._unread
        arrays = [
            np.empty(nbytes, np.uint8) if dtype in STRINGS else np.empty(shape, dtype)
            for dtype, shape, nbytes in tensors
        ]
        self.read_into(arrays)
        try:
            return [
                unpack_strings(array.tobytes(), dtype, shape) if dtype in STRINGS else array
                for array, (dtype, shape, _) in zip(arrays, tensors, strict=True)
            ]
        except ValueError as error:
            raise self._broken(error) from error

    def skip(self) -> None:
        left, self._unread = sum(tensor.nbytes for tensor in self._unread), ()
        try:
            while left:
                left -= len(self._reader.read(min(left, _PIECE)))
        except OSError as error:
            raise self._broken(error) from error

    def close(self, reason: str = "") -> None:
        """Frames that are still queued are lost. If there are none, the other end is told why."""
        with self._lock:
            if self._cause:
                return
            self._cause = reason or "it was closed"
            self._write(Frame(reason.encode(errors="replace")[:_MAX_REASON], kind=GOODBYE))
            self._shut_down()
            self._queue.put(None)

    def _broken(self, error: Exception | None = None) -> Broken:
        if error:
            self.close(getattr(error, "strerror", None) or str(error))
        return Broken(f"{self.name}: {self._cause}")

    def _write(self, *frames: Frame, wanted: Wanted = lambda: True) -> None:
        """The caller holds the lock."""
        if not self._writable:
            return
        self._written_at = time.monotonic()
        parts = [part for frame in frames for part in frame.parts]
        size = sum([frame.size for frame in frames])
        if not self._queued and size <= self._at_once:
            try:
                self._rest = self._write_at_once(parts, size)
            except OSError:
                self._shut_down()
            if not self._rest:
                return
            parts = []
        self._queued += 1
        self._queue.put((parts, wanted))

    def _write_at_once(self, parts: list[Buffer], size: int) -> list[Buffer]:
        """One system call, which does not wait. Returns what did not fit."""
        if self._tls:
            parts = [self._tls.seal(b"".join(parts))]
            size = len(parts[0])
        try:
            if size <= _SMALL:
                sent = self._socket.send(b"".join(parts), _AT_ONCE)
            else:
                sent = self._socket.sendmsg(parts[:_MAX_PARTS], (), _AT_ONCE)
        except BlockingIOError:
            return parts
        return _after(parts, sent) if sent < size else []

    def _shut_down(self) -> None:
        """Wakes all who wait. What has arrived can still be read, and may say what went wrong."""
        self._writable = False
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write_queued(self) -> None:
        while not self._cause:
            try:
                self._write_next()
            except queue.Empty:
                with self._lock:
                    if time.monotonic() - self._written_at >= self._beat:
                        self._written_at = time.monotonic()  # also if nothing can be written
                        self._write(Frame(b"", kind=HEARTBEAT))
            except OSError:
                with self._lock:
                    self._shut_down()
            except (ValueError, TypeError) as error:
                self.close(f"a frame cannot be sent: {error}")
        with self._lock, self._source.lock:
            self._socket.close()
        self._rest = []  # the tensors are let go, so that their memory can be unmapped
        while not self._queue.empty():
            self._queue.get()

    def _write_next(self) -> None:
        lists = [self._queue.get(timeout=max(0, self._written_at + self._beat - time.monotonic()))]
        lists += (self._queue.get() for _ in range(self._queue.qsize()))
        rest, self._rest = self._rest, []
        for run in _runs(rest):
            self._socket.sendall(run, _BLOCKING)
        due = (parts for parts, wanted in filter(None, lists) if wanted())
        for run in _runs(part for parts in due for part in parts):
            if self._tls:
                for at in range(0, len(run), _PIECE):
                    self._socket.sendall(self._tls.seal(run[at : at + _PIECE]), _BLOCKING)
            else:
                self._socket.sendall(run, _BLOCKING)
        with self._lock:
            self._queued -= len(lists)


def _after(parts: list[Buffer], count: int) -> list[Buffer]:
    """All but the first `count` bytes."""
    for index, part in enumerate(parts):
        view = memoryview(part)
        if count < view.nbytes:
            return [view.cast("B")[count:], *parts[index + 1 :]]
        count -= view.nbytes
    return []


def _runs(parts: Iterable[Buffer]) -> Iterator[memoryview]:
    """The same bytes, with small parts joined and large ones not copied."""
    joined = bytearray()
    for part in parts:
        view = memoryview(part)
        if joined and len(joined) + view.nbytes > _SMALL:
            yield memoryview(joined)
            joined = bytearray()
        if view.nbytes > _SMALL:
            yield view.cast("B")
        else:
            joined += view
    if joined:
        yield memoryview(joined)


class _Source(io.RawIOBase):
    """The bytes that come, for a BufferedReader. They never just end: that is an OSError."""

    def __init__(self, sock: socket.socket, tls: Tls | None, beat: float) -> None:
        self.lock = threading.Lock()  # held while the descriptor is in use
        self._socket, self._tls, self._beat = sock, tls, beat
        self._sealed = memoryview(bytearray(_PIECE if tls else 0))
        # The kernel keeps the time. Python's timeout would add a `poll` to each call.
        sock.setblocking(True)
        timeval = struct.pack("ll", *divmod(round(beat * 1e6), 10**6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    def readable(self) -> bool:
        return True

    def readinto(self, view: Any) -> int:
        if not self._tls:  # a view that is larger than the reader's buffer is all wanted
            return self._receive(view, _ALL if len(view) > _SMALL else 0)
        while not (count := self._tls.open_into(view)):
            self._tls.feed(self._sealed[: self._receive(self._sealed, 0)])
        return count

    def _receive(self, view: memoryview, flags: int) -> int:
        for _ in range(_BEATS):
            try:
                with self.lock:
                    count = self._socket.recv_into(view, 0, flags)
            except BlockingIOError:
                continue
            if not count:
                raise ConnectionError("the other end hung up")
            return count
        raise TimeoutError(f"nothing has come for {self._beat * _BEATS:g} s")
