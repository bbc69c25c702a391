"""Makes kernels and functions out of their bodies.

Sizes and attributes are arguments, but for a few `constants` that no request changes. So a new
shape rarely needs the compiler, and nothing that a model says but an integer becomes source code.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from stageline.common.arrays import DType
from stageline.pipeline.kernels.program import Kernel, Launch
from stageline.pipeline.kernels.steps import Argument, Formula, Operand
from stageline.pipeline.kernels.tensor import HALF, Tensor

# The type in which each is computed. A float16 is that only in memory.
C_TYPES: dict[DType, str] = {
    np.dtype("float32"): "float",
    np.dtype("float16"): "float",
    np.dtype("int64"): "i64",
    np.dtype("int32"): "int",
    np.dtype("int16"): "short",
    np.dtype("int8"): "signed char",
    np.dtype("uint64"): "u64",
    np.dtype("uint32"): "unsigned",
    np.dtype("uint16"): "unsigned short",
    np.dtype("uint8"): "unsigned char",
    np.dtype("bool"): "unsigned char",
}

THREADS = 64  # an untuned work-group has so many: few enough for any kernel on any GPU


def pointer_type(dtype: DType) -> str:
    return f"GLOBAL {'half' if dtype == HALF else C_TYPES[dtype]}*"


def load(dtype: DType, pointer: str, index: str) -> str:
    return f"vload_half({index}, {pointer})" if dtype == HALF else f"{pointer}[{index}]"


def store(dtype: DType, pointer: str, index: str, value: str) -> str:
    if dtype == HALF:
        return f"vstore_half({value}, {index}, {pointer});"
    return f"{pointer}[{index}] = {value};"


def constants(**values: int) -> str:
    return f"enum {{ {', '.join(f'{name} = {value:d}' for name, value in values.items())} }};"


@lru_cache(4096)
def function(formula: Formula, types: tuple[DType, ...], result: DType) -> tuple[str, str]:
    """Its name and its text. Returning a bool turns every true value into 1."""
    names = zip(types, formula.parameters, strict=True)
    parameters = ", ".join(f"{C_TYPES[dtype]} {name}" for dtype, name in names)
    body = formula.body if re.search(r"\breturn\b", formula.body) else f"return {formula.body}\n;"
    returned = "bool" if result.kind == "b" else C_TYPES[result]
    name = _digest("f", returned, parameters, body)
    return name, f"INLINE {returned} {name}({parameters}) {{\n{body}\n}}"


def launch(
    nodes: Iterable[str],
    body: str,
    groups: int,
    threads: int,
    arguments: Mapping[str, Argument],
    functions: Iterable[str] = (),
) -> Launch:
    """Run `body`, in which each argument is a variable of its name, and `x(i)` reads tensor x.

    The kernel's signature is made from the arguments, so the two cannot disagree.
    """
    values = {name: _operand(each) for name, each in arguments.items()}
    signature = tuple((name, x.dtype, isinstance(x, Tensor)) for name, x in values.items())
    kernel = _kernel(body, threads, signature, tuple(functions))
    return Launch(tuple(dict.fromkeys(nodes)), kernel, groups, threads, tuple(values.values()))


def _operand(argument: Argument) -> Operand:
    if isinstance(argument, float | np.float16):
        return np.float32(argument)
    return np.int32(argument) if isinstance(argument, int) else argument


@lru_cache(4096)
def _kernel(
    body: str,
    threads: int,
    signature: tuple[tuple[str, DType, bool], ...],
    functions: tuple[str, ...],
) -> Kernel:
    """A tensor is passed as its block of memory and an offset in bytes, since OpenCL has no way to
    pass a pointer into a buffer."""
    parameters = ", ".join(
        f"GLOBAL char* {name}_block, i64 {name}_offset" if tensor else f"{C_TYPES[dtype]} {name}"
        for name, dtype, tensor in signature
    )
    tensors = {name: dtype for name, dtype, tensor in signature if tensor}
    lines = [constants(THREADS=threads)]
    for name, dtype in tensors.items():
        pointer = pointer_type(dtype)
        lines.append(f"{pointer} {name} = ({pointer})({name}_block + {name}_offset);")
        lines.append(f"#define {name}(index) {load(dtype, name, 'index')}")
    text = "\n".join([*lines, body, *(f"#undef {name}" for name in tensors)])
    name = _digest("k", parameters, text)
    return Kernel(name, f"KERNEL({threads}) void {name}({parameters}) {{\n{text}\n}}", functions)


def _digest(prefix: str, *texts: str) -> str:
    return prefix + hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]
