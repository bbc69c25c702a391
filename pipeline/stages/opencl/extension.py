"""The extensions that record launches. PyOpenCL wraps neither, so they are called by ctypes."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import CFUNCTYPE, byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple, Protocol, Self

import pyopencl as cl

Device = Any
Event = Any

_LOADER = ctypes.CDLL(cl._cl.__file__)  # this finds the ICD loader that PyOpenCL itself uses


class BoundKernel(NamedTuple):
    """A kernel whose arguments are set, with its global and local size."""

    kernel: Any
    size: int
    threads: int

    @property
    def arguments(self) -> tuple[object, ...]:
        """The arguments from the kernel to the local size, as every launching call takes them."""
        sizes = byref(c_size_t(self.size)), byref(c_size_t(self.threads))
        return self.kernel.int_ptr, 1, None, *sizes


class Recording(NamedTuple):
    """Launches that can be replayed."""

    replay: Callable[[], Sequence[Event]]  # only the events say whether the kernels ran
    close: Callable[[], None]


class Recorder(Protocol):
    """An extension that records launches."""

    name: str
    queue_properties: int  # the queue that replays must have these

    def record(self, queue: Any, launches: Sequence[BoundKernel]) -> Recording: ...


class Functions:
    """An extension's C functions, by name."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions

    @classmethod
    def find(
        cls, device: Device, signatures: Mapping[str, Any], libraries: Sequence[str] = ()
    ) -> Self | None:
        """Some drivers only export them, from one of `libraries`, which is then loaded already."""
        ask = CFUNCTYPE(c_void_p, c_void_p, c_char_p)
        lookup = ask(("clGetExtensionFunctionAddressForPlatform", _LOADER))
        exporters = [_LOADER]
        for library in libraries:
            with suppress(OSError):
                exporters.append(ctypes.CDLL(library, os.RTLD_NOLOAD))
        functions = {}
        for name, signature in signatures.items():
            exported = ((name, each) for each in exporters if hasattr(each, name))
            if not (
                where := lookup(device.platform.int_ptr, name.encode()) or next(exported, None)
            ):
                return None
            functions[name] = signature(where)
        return cls(functions)

    def call(self, name: str, *arguments: object) -> None:
        _check(name, self._functions[name](*arguments))

    def enqueue(self, name: str, *arguments: object) -> list[Event]:
        """Call a function that ends with a wait list and an event. Returns the event, if any."""
        event = c_void_p()
        self.call(name, *arguments, 0, None, byref(event))
        return [cl.Event.from_int_ptr(event.value, retain=False)] if event else []

    def create(self, name: str, *arguments: object) -> int:
        """Call a function that returns a handle, and puts its status in a last argument."""
        status = c_int32()
        handle: int = self._functions[name](*arguments, byref(status))
        _check(name, status.value)
        return handle


def query(device: Device, name: int, kind: Any) -> int:
    """A number that PyOpenCL does not know how to ask for, or 0 if the device does not say."""
    signature = CFUNCTYPE(c_int32, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p)
    value = kind()
    signature(("clGetDeviceInfo", _LOADER))(
        device.int_ptr, name, ctypes.sizeof(kind), byref(value), None
    )
    return int(value.value)


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"{name} failed with status {status}")
