"""Matrix products by cuBLASLt, through ctypes: CuPy's own wrappers refuse to be captured.

The library's matrices are column-major. So it is asked for the transpose of the result, which is
the transpose of b times the transpose of a.
"""

import ctypes
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from stageline.pipeline.core.backends import Precision
from stageline.pipeline.kernels.steps import Product
from stageline.pipeline.kernels.tensor import HALF, Tensor
from stageline.pipeline.stages.cuda.stream import Command, CudaStream, address
from stageline.pipeline.stages.gpu.driver import Region, Unsuited

_p, _i, _z = c_void_p, c_int, c_size_t
_KINDS = "MatmulDesc", "MatrixLayout", "MatmulPreference"
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [_p],
    "MatmulDescCreate": [_p, _i, _i],
    "MatrixLayoutCreate": [_p, _i, c_uint64, c_uint64, c_int64],
    "MatmulPreferenceCreate": [_p],
    **{f"{kind}SetAttribute": [_p, _i, _p, _z] for kind in _KINDS},
    **{f"{kind}Destroy": [_p] for kind in _KINDS},
    "MatmulAlgoGetHeuristic": [*[_p] * 7, _i, _p, _p],
    "Matmul": [*[_p] * 14, _z, _p],
}
_R_32F, _R_16F = 0, 2
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_TRANSA, _TRANSB = 3, 4
_BATCH_COUNT, _BATCH_OFFSET = 5, 6
_MAX_WORKSPACE, _REDUCTION_MASK, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_IN_COMPUTE_TYPE = 2  # split sums are joined in float32, and in a fixed order
_ONE, _ZERO = c_float(1), c_float(0)


class _Heuristic(ctypes.Structure):
    """A `cublasLtMatmulHeuristicResult_t`."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("rest", c_int * 5),
    )


class Cublas:
    """A cuBLASLt handle on one stream."""

    def __init__(self, stream: CudaStream, workspace: Region, precision: Precision) -> None:
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        for name, arguments in _SIGNATURES.items():
            getattr(self._library, f"cublasLt{name}").argtypes = arguments
        self._stream, self._workspace, self._tf32 = stream, workspace, precision == "tf32"
        self._handle = c_void_p()
        self._call("Create", byref(self._handle))

    def bind(self, product: Product, a: int, b: int, out: int) -> Command:
        """One call takes the longer of the two batch axes, and a loop the shorter."""
        tensors, starts = (product.b, product.a, product.out), (b, a, out)
        itemsize, half = product.a.dtype.itemsize, product.a.dtype == HALF
        looped, batched = sorted((0, 1), key=product.out.shape.__getitem__)
        steps = [
            x.strides[axis] * itemsize for x in tensors for axis in (0, 1) if x.shape[axis] > 1
        ]
        with ExitStack() as stack:
            make = self._maker(stack)
            compute = _COMPUTE_32F_FAST_TF32 if self._tf32 and not half else _COMPUTE_32F
            layouts, turned = zip(*(self._layout(make, x, batched) for x in tensors), strict=True)
            if turned[2] or min(steps, default=0) < 0:
                raise Unsuited("cuBLASLt cannot follow these strides")
            transposes = {_TRANSA: c_int32(turned[0]), _TRANSB: c_int32(turned[1])}
            operation = make("MatmulDesc", (compute, _R_32F), transposes)
            wishes = dict.fromkeys(_ALIGNMENTS, c_uint32(math.gcd(256, *starts, *steps)))
            room = {_MAX_WORKSPACE: c_uint64(self._workspace.size)}
            preference = make(
                "MatmulPreference",
                (),
                {**wishes, **room, _REDUCTION_MASK: c_uint32(_IN_COMPUTE_TYPE)},
            )
            result, found = _Heuristic(), c_int()
            asked = self._handle, operation, *layouts, layouts[2], preference
            self._call("MatmulAlgoGetHeuristic", *asked, 1, byref(result), byref(found))
            if not found.value or result.state:
                raise Unsuited("cuBLASLt has no algorithm for this product")

            def multiply() -> None:
                for i in range(product.out.shape[looped]):
                    first, second, to = (
                        (start + i * x.strides[looped] * itemsize, layout)
                        for x, start, layout in zip(tensors, starts, layouts, strict=True)
                    )
                    self._call(
                        "Matmul",
                        *(self._handle, operation, byref(_ONE), *first, *second, byref(_ZERO)),
                        *(*to, *to, byref(result), address(self._workspace), self._workspace.size),
                        self._stream.pointer,
                    )

            weakref.finalize(multiply, stack.pop_all().close)
            return multiply

    def _layout(
        self, make: Callable[..., c_void_p], x: Tensor, batched: int
    ) -> tuple[c_void_p, bool]:
        """The layout of x's transpose, or of x itself if that lies column by column."""
        for turned, (along, across) in (False, (3, 2)), (True, (2, 3)):
            rows, columns = x.shape[along], x.shape[across]
            pitch = x.strides[across] if columns > 1 else rows
            if (rows == 1 or x.strides[along] == 1) and pitch >= rows:
                batches = {_BATCH_COUNT: c_int32(x.shape[batched])}
                apart = {_BATCH_OFFSET: c_int64(x.strides[batched] if x.shape[batched] > 1 else 0)}
                kind = _R_16F if x.dtype == HALF else _R_32F
                return make("MatrixLayout", (kind, rows, columns, pitch), batches | apart), turned
        raise Unsuited("cuBLASLt needs a matrix whose rows or columns have no gaps")

    def _maker(self, stack: ExitStack) -> Callable[..., c_void_p]:
        def make(kind: str, arguments: tuple[int, ...], attributes: dict[int, Any]) -> c_void_p:
            made = c_void_p()
            self._call(f"{kind}Create", byref(made), *arguments)
            stack.callback(self._call, f"{kind}Destroy", made)
            for name, value in attributes.items():
                self._call(f"{kind}SetAttribute", made, name, byref(value), ctypes.sizeof(value))
            return made

        return make

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise Unsuited(f"cublasLt{name} failed with status {status}")
