"""A stand-in for the parts of CuPy that the CUDA back end uses. Kernels run on the CPU.

It checks our calls and the numbers that our CUDA text computes, and says nothing about a driver.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from cupy import cuda

__all__ = ["RawModule", "cuda"]
__version__ = "0"


@cache
def _build(code):
    harness = Path(__file__).with_name("threads.cpp").read_text()
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=harness.replace("KERNEL_TEXT", code), text=True, check=True)
        return ctypes.CDLL(library)


class RawModule:
    def __init__(self, *, code):
        self._library = _build(code)

    def get_function(self, name):
        assert hasattr(self._library, name), "a kernel has to be extern C"
        return self._launch

    def _launch(self, grid, block, arguments):
        # CuPy would take a Python number for 64 bits, and a grid of 0 for 1, and say nothing.
        assert all(isinstance(each, np.generic) for each in arguments) and grid[0] > 0
        assert sum(each.nbytes for each in arguments) == self._library.bytes()
        packed = b"".join(each.tobytes().ljust(8, b"\0") for each in arguments)
        cuda.Stream.current.enqueue(lambda: self._library.launch(*grid, *block, packed))
