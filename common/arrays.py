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

# Text and bytes are both object arrays, so only `type_of` tells them apart.
STRING: DType = np.dtype(object)
BYTES: DType = np.dtype(bytes)
STRINGS = STRING, BYTES
_STRING_OVERHEAD = 50  # the bytes that Python takes for an empty one

# Each type under its number in ONNX.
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

# Likewise on the wire and in a slot, where there is one more.
WIRE_DTYPES = DTYPES | {64: BYTES}
WIRE_CODES = {dtype: code for code, dtype in WIRE_DTYPES.items()}


# It stands for an input that a request leaves out, and travels like any other array.
ABSENT: Array = np.empty((0,) * MAX_RANK, np.uint8)


def is_absent(array: Array) -> bool:
    return array.ndim == MAX_RANK and array.shape == ABSENT.shape


def type_of(array: Array) -> DType:
    """An empty array of objects counts as text, and will do for bytes too."""
    dtype = array.dtype
    return BYTES if dtype.hasobject and array.size and isinstance(array.flat[0], bytes) else dtype


def type_name(dtype: DType) -> str:
    return "str" if dtype == STRING else dtype.name


def named_type(name: str) -> DType:
    return STRING if name == "str" else np.dtype(name)


def as_array(name: str, value: ArrayLike, role: str = "input") -> Array:
    """A caller's value as an array of one of `WIRE_DTYPES`. It may share the caller's memory."""
    try:
        if type(array := value) is not np.ndarray:
            # PyTorch does not let NumPy read a tensor that is part of a gradient's graph.
            plain = value.detach() if hasattr(value, "detach") else value
            array = np.asarray(plain, STRING if _begins_with_string(value) else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{role} {name!r} is not an array: {error}") from error
    if array.ndim > MAX_RANK:
        raise InputError(f"{role} {name!r} has {array.ndim} dimensions; the limit is {MAX_RANK}")
    if array.dtype.kind in "OSUT":
        return _as_strings(name, array, role)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in CODES:
        raise InputError(
            f"{role} {name!r} is {array.dtype}; give floats, integers, bools, str or bytes"
        )
    return array


def _begins_with_string(value: object) -> bool:
    """NumPy would give all strings the longest one's width, and drop the NULs at their ends."""
    for _ in range(MAX_RANK):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    return isinstance(value, str | bytes)


def _as_strings(name: str, array: Array, role: str) -> Array:
    try:
        strings = array.astype(STRING)
        if type_of(strings) == STRING:
            "".join(strings.flat).encode()
        elif others := [each for each in strings.flat if not isinstance(each, bytes)]:
            raise TypeError(f"it has {type(others[0]).__name__} among its bytes")
    except (TypeError, UnicodeError) as error:
        raise InputError(
            f"{role} {name!r} holds neither numbers nor text nor bytes: {error}"
        ) from error
    return strings


def as_arrays(inputs: Inputs) -> dict[str, Array]:
    if not isinstance(inputs, (dict, Mapping)):  # the first is far quicker to tell
        raise InputError(f"a request is a dict of arrays by name, not {type(inputs).__name__}")
    return {str(name): as_array(name, value) for name, value in inputs.items()}


def size_of(arrays: Iterable[Array]) -> int:
    """The bytes of memory that they take."""
    return sum(
        a.nbytes + (sum(map(len, a.flat)) + a.size * _STRING_OVERHEAD if a.dtype.hasobject else 0)
        for a in arrays
    )


def pack_strings(array: Array) -> bytes:
    encoded = array.flat if type_of(array) == BYTES else [text.encode() for text in array.flat]
    return b"".join(len(text).to_bytes(4, "little") + text for text in encoded)


def unpack_strings(data: bytes, dtype: DType, shape: Shape) -> Array:
    """The inverse of `pack_strings`. Raises ValueError unless the bytes fill the shape exactly."""
    count = math.prod(shape)
    strings: list[bytes] = []
    end = 0
    while end < len(data) and len(strings) < count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end])
    if end != len(data) or len(strings) != count:
        raise ValueError(f"{len(data)} bytes do not hold exactly {count} strings")
    values = strings if dtype == BYTES else [*map(bytes.decode, strings)]
    return np.array(values, STRING).reshape(shape)
