"""What workers ask of Linux. Python lacks prctl, and conda's also memfd_create."""

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import socket
from contextlib import suppress
from typing import cast

_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the GIL
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_MAP_FIXED = 0x10
_DONT_WAIT = int(socket.MSG_DONTWAIT)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when the thread of `parent` that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before we asked
        os._exit(1)


def growing_memory(name: str) -> int:
    """The descriptor of an empty file in memory, which nobody can ever shrink."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
    return fd


def map_shared(fd: int, start: int, size: int) -> mmap.mmap:
    """Python's own mapping of a file takes a descriptor, and there may be none to spare."""
    memory = mmap.mmap(-1, size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(address, len(memory), access, flags, fd, start) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def write_at_once(fd: int, data: bytes) -> None:
    """For a few bytes that are known to fit.

    Python's own `write` gives up the GIL, and getting it back can take far longer than the call.
    """
    _libc.write(fd, data, len(data))


def receive_at_once(link: socket.socket, buffer: ctypes.Array[ctypes.c_char]) -> bytes | None:
    """What has come, without giving up the GIL: b"" at the end, or None if nothing has yet."""
    size = _libc.recv(link.fileno(), buffer, len(buffer), _DONT_WAIT)
    if size < 0 and ctypes.get_errno() == errno.EAGAIN:
        return None
    return cast(bytes, buffer[: max(0, size)])


def wait_your_turn() -> None:
    """From now on, this thread and those that it starts push no other off its core when they wake.

    With a core free that changes nothing. Without one, work adds up meanwhile and is done in one
    go, and a thread is not run just to find that the one it displaced has the GIL.
    """
    with suppress(OSError):  # some sandboxes have no policies
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
