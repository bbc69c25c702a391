"""Kernel text. One text serves CUDA C++ and OpenCL C 1.2, behind the prelude of either.

Sizes and attributes are arguments, never text. So a new shape rarely needs the compiler, and
nothing that a model says can become source code.
"""

from functools import cache

import numpy as np

from stageline.proto.arrays import DType
from stageline.proto.errors import ConfigError

ENTRY = "run"

CUDA_PRELUDE = """\
#define KERNEL extern "C" __global__
#define GLOBAL
#define LOCAL __shared__
#define BARRIER __syncthreads()
#define GROUP ((int)blockIdx.x)
#define THREAD ((int)threadIdx.x)
typedef long long i64;
"""

OPENCL_PRELUDE = """\
#define KERNEL __kernel
#define GLOBAL __global
#define LOCAL __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GROUP ((int)get_group_id(0))
#define THREAD ((int)get_local_id(0))
typedef long i64;
"""

_C_TYPES: dict[DType, str] = {
    np.dtype("float32"): "float",
    np.dtype("int64"): "i64",
    np.dtype("int32"): "int",
    np.dtype("int8"): "signed char",
    np.dtype("uint8"): "unsigned char",
    np.dtype("bool"): "unsigned char",
}


def c_type(dtype: DType) -> str:
    if dtype not in _C_TYPES:
        raise ConfigError(f"GPU stages have no {dtype}, only {', '.join(map(str, _C_TYPES))}")
    return _C_TYPES[dtype]


@cache
def kernel_source(
    body: str,
    threads: int,
    tensors: tuple[tuple[str, DType], ...],
    scalars: tuple[tuple[str, DType], ...],
) -> str:
    """A whole kernel, in whose body each tensor is a typed pointer.

    A tensor is passed as its block of memory and an offset in bytes, since OpenCL has no way to
    pass a pointer into a buffer.
    """
    parameters = [f"GLOBAL char* {name}_block, i64 {name}_offset" for name, _ in tensors]
    parameters += [f"{c_type(dtype)} {name}" for name, dtype in scalars]
    lines = [f"#define THREADS {threads}", f"KERNEL void {ENTRY}({', '.join(parameters)}) {{"]
    for name, dtype in tensors:
        pointer = f"GLOBAL {c_type(dtype)}*"
        lines.append(f"{pointer} {name} = ({pointer})({name}_block + {name}_offset);")
    return "\n".join([*lines, body, "}\n"])
