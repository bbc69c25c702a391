"""Reads and checks the arrays and results in messages, and converts descriptions both ways."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message

from stageline.common.arrays import (
    MAX_RANK,
    STRINGS,
    WIRE_CODES,
    WIRE_DTYPES,
    Array,
    DType,
    Shape,
    named_type,
    type_name,
    unpack_strings,
)
from stageline.common.errors import InputError, StageError
from stageline.common.result import Result
from stageline.common.wire import outline
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.pieces import gather

MAX_TENSOR_BYTES = (2 << 30) - (1 << 20)  # in one message

# A request's size in bytes bounds none of these, and so does not bound the memory that it takes.
MAX_OUTLINE = 256 << 10
MAX_STRINGS = 1 << 22
MAX_EXTENT = 1 << 31  # the product of a tensor's sizes other than 0

_OPTIONAL: tuple[Any, ...] = ("state", "generate")  # the keys that only some descriptions have


def parse(from_bytes: Callable[[bytes], Message], data: bytes) -> Message:
    """Parse a request that anyone may have sent."""
    try:
        if len(data) > MAX_OUTLINE:
            parts = outline(data, range(len(data)), from_bytes(b"").DESCRIPTOR)
            if any(size > MAX_OUTLINE for size in accumulate(parts)):
                raise ValueError(f"it has over {MAX_OUTLINE:,} bytes that are not tensors' data")
        return from_bytes(data)
    except (DecodeError, ValueError) as error:
        raise InputError(f"the message cannot be read: {error}") from error


def read_tensors(tensors: Sequence[pb.Tensor], gathered: Iterable[Array] = ()) -> dict[str, Array]:
    """Arrays by name, not to be written. `gathered` is the data of those that came in pieces."""
    arrays: dict[str, Array] = {}
    gathered = iter(gathered)
    for tensor in tensors[:]:
        if tensor.name in arrays:
            raise InputError(f"tensor {tensor.name!r} is given twice")
        try:
            if (dtype := WIRE_DTYPES.get(tensor.dtype)) is None:
                raise ValueError(f"{tensor.dtype} is not a type; see DataType in pipeline.proto")
            data = next(gathered, b"") if tensor.piecewise_bytes else tensor.data
            arrays[tensor.name] = decode(dtype, check_shape(dtype, tensor.shape), data)
        except ValueError as error:
            raise InputError(f"tensor {tensor.name!r}: {error}") from error
    return arrays


def check_shape(dtype: DType, sizes: Sequence[int]) -> Shape:
    if len(sizes) > MAX_RANK:
        raise ValueError(f"it has {len(sizes)} dimensions; the limit is {MAX_RANK}")
    shape = list(sizes[:])
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative size")
    limit = MAX_STRINGS if dtype in STRINGS else MAX_EXTENT
    if math.prod(filter(None, shape)) > limit:
        raise ValueError(f"shape {shape} is too large; the limit is {limit:,} elements")
    return tuple(shape)


def decode(dtype: DType, shape: Shape, data: bytes | Array) -> Array:
    if dtype in STRINGS:
        return unpack_strings(bytes(data), dtype, shape)
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{dtype}{list(shape)} takes {needed} bytes, but {len(data)} were sent")
    if dtype.kind == "b" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise ValueError("a bool must be the byte 0 or 1")
    return np.ndarray(shape, dtype, data)


def check_sendable(id: int, arrays: Iterable[Array]) -> None:
    if (size := sum(array.nbytes for array in arrays)) > MAX_TENSOR_BYTES:
        problem = f"has {size:,} bytes, and one message takes {MAX_TENSOR_BYTES:,}; send fewer rows"
        raise StageError(f"the result of request {id} {problem}", id)


def read_result(message: pb.Result, following: Iterable[bytes] = ()) -> Result:
    """Its pieces, if it has any, are taken from the `following` messages."""
    names, arrays = [], []
    for tensor in message.outputs[:]:  # protobuf's own containers are slow to iterate over
        names.append(tensor.name)
        dtype, shape = WIRE_DTYPES[tensor.dtype], tuple(tensor.shape[:])
        if size := tensor.piecewise_bytes:
            arrays.append(decode(dtype, shape, gather(size, iter(following))))
        else:
            arrays.append(decode(dtype, shape, tensor.data).copy())
    return Result(message.id, names, arrays)


def write_description(description: Mapping[str, Any]) -> pb.Description:
    return pb.Description(
        name=description["name"],
        inputs=map(_write_spec, description["inputs"]),
        outputs=map(_write_spec, description["outputs"]),
        stages=description["stages"],
        state=description.get("state"),
        generate=description.get("generate"),
    )


def read_description(message: pb.Description) -> dict[str, Any]:
    return {
        "name": message.name,
        "inputs": [_read_spec(spec) for spec in message.inputs],
        "outputs": [_read_spec(spec) for spec in message.outputs],
        "stages": [
            _as_dict(stage) | {"pids": list(stage.pids), "inputs": dict(stage.inputs)}
            for stage in message.stages
        ],
        **{key: _as_dict(getattr(message, key)) for key in _OPTIONAL if message.HasField(key)},
    }


def _as_dict(message: Message) -> dict[str, Any]:
    return {field: getattr(message, field) for field in message.DESCRIPTOR.fields_by_name}


def _write_spec(spec: Mapping[str, Any]) -> pb.TensorSpec:
    return pb.TensorSpec(
        name=spec["name"],
        dtype=pb.DataType.Name(WIRE_CODES[named_type(spec["dtype"])]),
        shape=(
            pb.Dimension(size=size) if isinstance(size, int) else pb.Dimension(name=size)
            for size in spec["shape"] or ()
        ),
        any_rank=spec["shape"] is None,
        optional=spec.get("optional", False),
    )


def _read_spec(spec: pb.TensorSpec) -> dict[str, Any]:
    shape = [size.size if size.HasField("size") else size.name or None for size in spec.shape]
    dtype = type_name(WIRE_DTYPES[spec.dtype])
    described = {"name": spec.name, "dtype": dtype, "shape": None if spec.any_rank else shape}
    return described | ({"optional": True} if spec.optional else {})
