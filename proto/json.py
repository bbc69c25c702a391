"""JSON, and tensors in it. Nothing is rounded, wrapped or guessed, but a float to its type."""

import base64
import json
import math
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from stageline.common.arrays import BYTES, MAX_RANK, STRING, Array, DType, type_name
from stageline.common.errors import InputError

MAX_JSON = 32 << 20  # bytes of a request; the parser holds up all other threads while it runs
MAX_VALUES = 1 << 24  # in a reply's tensor

NOT_FINITE = "NaN", "Infinity", "-Infinity"
_TYPES: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}, "O": {str}}
_AT_ONCE = 1 << 14  # values that are written while other threads wait

_dump = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, default=lambda data: base64.b64encode(data).decode()
).encode


class _Bare(str):
    """NaN or an infinity without quotes, as Python writes them. It is a float, and no string."""


def read_object(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats, parse_constant=_Bare)
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError("the body must be a JSON object, in braces")
    return document


def field(document: Mapping[str, Any], key: str, kind: type, default: Any = ...) -> Any:
    """A value of that type. Null counts as left out."""
    if (value := document.get(key)) is None and default is not ...:
        return default
    if type(value) is not kind:
        wanted = {str: "a string", int: "an integer", bool: "true or false", list: "a list"}
        found = "it is missing" if value is None else f"not {value!r:.40}"
        raise InputError(f"`{key}` must be {wanted.get(kind, 'an object')}; {found}")
    return value


def read_array(value: object, dtype: DType) -> Array:
    """From nested lists. Raises ValueError or OverflowError."""
    if dtype == BYTES:
        return from_base64(read_array(value, STRING))
    shape: list[int] = []
    items: list[Any] = [value]
    while (types := set(map(type, items))) == {list}:
        size, *others = set(map(len, items))
        if others:
            raise ValueError(
                f"it is ragged: lists of {size} and {others[0]} items lie side by side"
            )
        if len(shape := [*shape, size]) > MAX_RANK:
            raise ValueError(f"it has over {MAX_RANK} dimensions")
        items = [*chain.from_iterable(items)]
    if list in types:
        raise ValueError("it is ragged: lists and values lie side by side")
    words = NOT_FINITE if dtype.kind == "f" else ()
    if not types <= (allowed := _TYPES[dtype.kind]):
        for item in items:
            if type(item) not in allowed and item not in words:
                raise ValueError(f"it takes {type_name(dtype)}, not {json.dumps(item):.40}")
    with np.errstate(over="ignore"):
        array = np.array([*map(float, items)] if words and types - allowed else items, dtype)
    for i in np.flatnonzero(np.isinf(array)).tolist() if words else ():
        if items[i] not in words:
            raise OverflowError(f"a value does not fit in {dtype}")
    return array.reshape(shape)


def from_base64(text: Array) -> Array:
    """Lines may be wrapped, as the `base64` command does it. Raises ValueError."""
    try:
        data = [base64.b64decode("".join(each.split()), validate=True) for each in text.flat]
    except ValueError as error:
        raise ValueError(f"it takes bytes, which JSON carries as base64: {error}") from error
    return np.array(data, STRING).reshape(text.shape)


def write(document: object) -> bytes:
    """It may have arrays as values."""
    return "".join(_pieces(document)).encode()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.100} comes twice")
        found[key] = value
    return found


def _pieces(value: object) -> Iterator[str]:
    if isinstance(value, np.ndarray):
        if (count := _count(value)) > MAX_VALUES:
            raise InputError(
                f"an output has {count:,} values, and JSON takes {MAX_VALUES:,}; "
                "use KServe's binary extension, or gRPC"
            )
        yield _write_array(value)
    elif isinstance(value, dict):
        yield "{"
        for i, (key, item) in enumerate(value.items()):
            yield f"{',' * bool(i)}{_dump(key)}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for i, item in enumerate(value):
            yield "," if i else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield _dump(value)


def _count(array: Array) -> int:
    """An empty array still takes a list for each row."""
    return math.prod(size or 1 for size in array.shape) if not array.size else array.size


def _write_array(array: Array) -> str:
    if (count := _count(array)) > _AT_ONCE and len(array):
        if not (step := _AT_ONCE * len(array) // count):
            return f"[{','.join(map(_write_array, array))}]"
        parts = (_write_array(array[i : i + step])[1:-1] for i in range(0, len(array), step))
        return f"[{','.join(parts)}]"
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        spelt = array.astype(object)
        masks = np.isnan(array), np.isposinf(array), np.isneginf(array)
        for word, mask in zip(NOT_FINITE, masks, strict=True):
            spelt[mask] = word
        array = spelt
    return _dump(array.tolist())
