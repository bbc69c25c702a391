"""The arrays that can travel through a pipeline, and the bytes of those that hold strings."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stageline.common.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Inputs = Mapping[str, ArrayLike]

MAX_RANK = 32

# Strings are object arrays of `str`.
STRING: DType = np.dtype(object)
_STRING_OVERHEAD = 50  # the bytes that Python takes for an empty one

# Each type under its number in ONNX, which is also its number on the wire and in a slot.
DTYPES: dict[int, DType] = {
    1: np.dtype("float32"),
    2: np.dtype("uint8"),
    3: np.dtype("int8"),
    4: np.dtype("uint16"),
    5: np.dtype("int16"),
    6: np.dtype("int32"),
    7: np.dtype("int64"),
    8: STRING,
    9: np.dtype("bool"),
    10: np.dtype("float16"),
    11: np.dtype("float64"),
    12: np.dtype("uint32"),
    13: np.dtype("uint64"),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def type_name(dtype: DType) -> str:
    return "str" if dtype == STRING else dtype.name


def named_type(name: str) -> DType:
    return STRING if name == "str" else np.dtype(name)


def as_array(name: str, value: ArrayLike, role: str = "input") -> Array:
    """A caller's value as an array of one of `DTYPES`. It may share the caller's memory."""
    try:
        # PyTorch does not let NumPy read a tensor that is part of a gradient's graph.
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{role} {name!r} is not an array: {error}") from error
    if array.ndim > MAX_RANK:
        raise InputError(f"{role} {name!r} has {array.ndim} dimensions; the limit is {MAX_RANK}")
    if array.dtype.kind in "OUT":
        return _as_strings(name, value, array, role)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in CODES:
        raise InputError(f"{role} {name!r} is {array.dtype}; give floats, integers, bools or str")
    return array


def _as_strings(name: str, value: ArrayLike, array: Array, role: str) -> Array:
    try:
        # The conversion to NumPy's text of fixed width has dropped the NULs at the strings' ends.
        if array.dtype.kind == "U" and not isinstance(value, np.ndarray):
            array = np.asarray(value, np.dtypes.StringDType())
        strings = array.astype(STRING)
        "".join(strings.flat).encode()
    except (TypeError, UnicodeError) as error:
        raise InputError(f"{role} {name!r} holds neither numbers nor text: {error}") from error
    return strings


def as_arrays(inputs: Inputs) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise InputError(f"a request is a dict of arrays by name, not {type(inputs).__name__}")
    return {str(name): as_array(name, value) for name, value in inputs.items()}


def size_of(arrays: Iterable[Array]) -> int:
    """The bytes of memory that they take."""
    return sum(
        a.nbytes + (sum(map(len, a.flat)) + a.size * _STRING_OVERHEAD if a.dtype.hasobject else 0)
        for a in arrays
    )


def pack_strings(array: Array) -> bytes:
    encoded = [text.encode() for text in array.flat]
    return b"".join(len(text).to_bytes(4, "little") + text for text in encoded)


def unpack_strings(data: bytes, shape: Shape) -> Array:
    """The inverse of `pack_strings`. Raises ValueError unless the bytes fill the shape exactly."""
    count = math.prod(shape)
    strings: list[str] = []
    end = 0
    while end < len(data) and len(strings) < count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end].decode())
    if end != len(data) or len(strings) != count:
        raise ValueError(f"{len(data)} bytes do not hold exactly {count} strings")
    return np.array(strings, STRING).reshape(shape)
