"""KServe's messages, from a descriptor pool of their own, and the arrays in them."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool

from stageline.common.arrays import BYTES, STRINGS, WIRE_DTYPES, Array, DType, pack_strings
from stageline.common.errors import InputError, suggest
from stageline.common.result import Result
from stageline.proto.messages import check_sendable, check_shape, decode

Message = Any
Parameters = Mapping[str, Any]

SCALAR = (1,)  # Triton has no tensors without dimensions, and gives a scalar this shape
MAX_SEQUENCE_ID = 128  # bytes, as in Triton

(FILE,) = descriptor_pb2.FileDescriptorSet.FromString(
    files("stageline.proto").joinpath("kserve.desc").read_bytes()
).file
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(FILE)
SERVICE = _POOL.FindServiceByName("inference.GRPCInferenceService")

DATATYPES: dict[DType, str] = {
    dtype: "BYTES" if dtype in STRINGS else dtype.name.upper().replace("FLOAT", "FP")
    for dtype in WIRE_DTYPES.values()
}
_DTYPES = {name: dtype for dtype, name in DATATYPES.items()} | {"BYTES": BYTES}
_SHARED_FIELDS = {"INT8": "int", "INT16": "int", "INT32": "int"}
_SHARED_FIELDS |= {"UINT8": "uint", "UINT16": "uint", "UINT32": "uint"}


def read_inputs(request: Message) -> dict[str, Array]:
    raw, arrays = request.raw_input_contents, dict[str, Array]()
    if raw and len(raw) != len(request.inputs):
        raise InputError(f"there are {len(request.inputs)} inputs, but {len(raw)} raw contents")
    for i, tensor in enumerate(request.inputs):
        with reading(tensor.name, arrays):
            arrays[tensor.name] = _read_input(tensor, raw[i] if raw else None)
    return arrays


@contextmanager
def reading(name: str, earlier: Container[str] = ()) -> Iterator[None]:
    """A block that decodes one input."""
    if name in earlier:
        raise InputError(f"input {name!r:.100} is given twice")
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise InputError(f"input {name!r:.100}: {error}") from error


def read_type(datatype: str) -> DType:
    if datatype not in _DTYPES:
        raise ValueError(f"{datatype!r:.40} is not a type; {suggest(datatype[:40], _DTYPES)}")
    return _DTYPES[datatype]


def read_wanted(request: Message) -> list[str]:
    """The names of the outputs to send, in order. None stands for all."""
    for tensor in request.outputs:
        refuse_extensions(tensor.parameters)
    return list(dict.fromkeys(tensor.name for tensor in request.outputs))


def check_wanted(wanted: Iterable[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            raise InputError(f"the model has no output {name!r:.100}; {suggest(name[:100], known)}")


def select(result: Result, wanted: Sequence[str]) -> dict[str, Array]:
    check_wanted(wanted, result.keys())  # again, since a reload may have changed the outputs
    return {name: result[name] for name in wanted or result.keys()}


def read_parameters(request: Message) -> Parameters:
    return {
        name: getattr(parameter, kind)
        for name, parameter in request.parameters.items()
        if (kind := parameter.WhichOneof("parameter_choice"))
    }


def read_sequence(given: Parameters) -> tuple[int | str, bool, bool]:
    """The id of the request's sequence, and whether the request starts it and ends it."""
    id = given.get("sequence_id")
    if (
        not id
        or type(id) not in (int, str)
        or len(str(id).encode(errors="replace")) > MAX_SEQUENCE_ID
    ):
        raise InputError(
            "this model keeps state, so each request needs a `sequence_id`: an integer other "
            f"than 0, or a string of 1 to {MAX_SEQUENCE_ID} bytes"
        )
    start, end = given.get("sequence_start", False), given.get("sequence_end", False)
    if not (isinstance(start, bool) and isinstance(end, bool)):
        raise InputError(
            "give `sequence_start` and `sequence_end` as true or false, in gRPC a `bool_param`"
        )
    return id, start, end


def write_outputs(response: Message, result: Result, wanted: Sequence[str]) -> None:
    check_sendable(result.id, (arrays := select(result, wanted)).values())
    for name, array in arrays.items():
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        data = pack_strings(array) if array.dtype.hasobject else array.tobytes()
        response.raw_output_contents.append(data)


def _read_input(tensor: Message, raw: bytes | None) -> Array:
    refuse_extensions(tensor.parameters)
    shape = check_shape(dtype := read_type(tensor.datatype), tensor.shape)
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
    return np.fromiter(values, object if dtype == BYTES else dtype, len(values)).reshape(shape)


def refuse_extensions(parameters: Iterable[str]) -> None:
    """Ignoring one of these would give a result other than the one that was asked for."""
    for name in parameters:
        if name.startswith(("shared_memory", "classification")):
            raise InputError(f"Triton's extension {name!r:.100} is not served; do without it")
