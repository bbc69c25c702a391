"""KServe's messages, from a descriptor pool of their own, and the arrays in them."""

import math
from collections.abc import Container, Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool

from stageline.common.arrays import DTYPES, STRING, Array, DType, pack_strings
from stageline.common.errors import InputError, suggest
from stageline.common.result import Result
from stageline.proto.messages import check_sendable, check_shape, decode

Message = Any

SCALAR = (1,)  # Triton has no tensors without dimensions, and gives a scalar this shape
MAX_SEQUENCE_ID = 128  # bytes, as in Triton

(FILE,) = descriptor_pb2.FileDescriptorSet.FromString(
    files("stageline.proto").joinpath("kserve.desc").read_bytes()
).file
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(FILE)
SERVICE = _POOL.FindServiceByName("inference.GRPCInferenceService")

DATATYPES: dict[DType, str] = {
    dtype: "BYTES" if dtype == STRING else dtype.name.upper().replace("FLOAT", "FP")
    for dtype in DTYPES.values()
}
_DTYPES = {name: dtype for dtype, name in DATATYPES.items()}
_SHARED_FIELDS = {"INT8": "int", "INT16": "int", "INT32": "int"}
_SHARED_FIELDS |= {"UINT8": "uint", "UINT16": "uint", "UINT32": "uint"}


def read_inputs(request: Message, scalars: Container[str]) -> dict[str, Array]:
    """`scalars` names the inputs that have no dimensions in the model."""
    raw, arrays = request.raw_input_contents, {}
    if raw and len(raw) != len(request.inputs):
        raise InputError(f"there are {len(request.inputs)} inputs, but {len(raw)} raw contents")
    for i, tensor in enumerate(request.inputs):
        if tensor.name in arrays:
            raise InputError(f"input {tensor.name!r} is given twice")
        try:
            array = _read_input(tensor, raw[i] if raw else None)
        except (ValueError, OverflowError) as error:
            raise InputError(f"input {tensor.name!r}: {error}") from error
        is_scalar = array.shape == SCALAR and tensor.name in scalars
        arrays[tensor.name] = array.reshape(()) if is_scalar else array
    return arrays


def read_wanted(request: Message, known: Sequence[str]) -> Sequence[str]:
    """The names of the outputs to send, in order."""
    wanted = [tensor.name for tensor in request.outputs]
    for tensor in request.outputs:
        if tensor.name not in known:
            raise InputError(
                f"the model has no output {tensor.name!r}; {suggest(tensor.name, known)}"
            )
        _refuse_extensions(tensor)
    return list(dict.fromkeys(wanted)) or known


def read_sequence(request: Message) -> tuple[int | str, bool, bool]:
    """The id of the request's sequence, and whether the request starts it and ends it."""
    given = {
        name: getattr(parameter, kind)
        for name, parameter in request.parameters.items()
        if (kind := parameter.WhichOneof("parameter_choice"))
    }
    id = given.get("sequence_id")
    if not id or type(id) not in (int, str) or len(str(id).encode()) > MAX_SEQUENCE_ID:
        raise InputError(
            "this model keeps state, so each request needs a `sequence_id`: an integer other "
            f"than 0, or a string of 1 to {MAX_SEQUENCE_ID} bytes"
        )
    start, end = given.get("sequence_start", False), given.get("sequence_end", False)
    if not (isinstance(start, bool) and isinstance(end, bool)):
        raise InputError("give `sequence_start` and `sequence_end` as `bool_param`")
    return id, start, end


def write_outputs(response: Message, result: Result, names: Sequence[str]) -> None:
    arrays = [result[name] for name in names]
    check_sendable(result.id, arrays)
    for name, array in zip(names, arrays, strict=True):
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        data = pack_strings(array) if array.dtype == STRING else array.tobytes()
        response.raw_output_contents.append(data)


def _read_input(tensor: Message, raw: bytes | None) -> Array:
    _refuse_extensions(tensor)
    if (dtype := _DTYPES.get(tensor.datatype)) is None:
        raise ValueError(f"{tensor.datatype!r} is not a type; {suggest(tensor.datatype, _DTYPES)}")
    shape = check_shape(dtype, tensor.shape)
    given = tensor.contents.ListFields() if tensor.HasField("contents") else []
    if raw is not None:
        if given:
            raise ValueError("it has `contents`, but the request has raw contents; use one of them")
        return decode(dtype, shape, raw)
    expected = f"{_SHARED_FIELDS.get(tensor.datatype, tensor.datatype.lower())}_contents"
    if wrong := [field.name for field, _ in given if field.name != expected]:
        raise ValueError(f"it is {tensor.datatype}, which cannot be in `{wrong[0]}`")
    values = given[0][1] if given else ()
    if len(values) != math.prod(shape):
        raise ValueError(f"shape {list(shape)} takes {math.prod(shape)} values, not {len(values)}")
    elements = map(bytes.decode, values) if dtype == STRING else values
    return np.fromiter(elements, dtype, len(values)).reshape(shape)


def _refuse_extensions(tensor: Message) -> None:
    """Ignoring one of these would give a result other than the one that was asked for."""
    for name in tensor.parameters:
        if name.startswith(("shared_memory", "classification")):
            raise InputError(f"Triton's extension {name!r} is not served; do without it")
