"""A stand-in for the parts of CuPy that the CUDA back end uses. Kernels run on the CPU.

It checks our calls and the numbers that our CUDA text computes, and says nothing about a driver.
"""

from cupy import cuda

__all__ = ["cuda"]
__version__ = "0"
