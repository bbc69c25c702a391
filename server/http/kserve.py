"""KServe v2 over REST, with the binary extension and the calls that Triton adds."""

import math
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np

from stageline.common.arrays import BYTES, STRING, Array, pack_strings
from stageline.common.errors import InputError, PipelineStopped
from stageline.proto import json
from stageline.proto.json import field
from stageline.proto.kserve import DATATYPES, read_type, reading, refuse_extensions, select
from stageline.proto.messages import check_shape, decode
from stageline.server import models
from stageline.server.http.routes import BINARY, JSON_LENGTH, Call, Reply, Route
from stageline.server.models import Document
from stageline.server.repository import Entry
from stageline.server.triton import plan_for


def json_length(headers: Mapping[str, str], body: bytes) -> int:
    """How much of a body is JSON."""
    given = headers.get(JSON_LENGTH, str(len(body)))
    if not (given.isdecimal() and len(given) < 20 and int(given) <= len(body)):
        raise InputError(f"{JSON_LENGTH} must be a number of bytes up to the body's {len(body):,}")
    return int(given)


def _entry(call: Call) -> Entry:
    return models.find(call.repository, call.name or "", call.version)


def _infer(call: Call) -> Reply:
    served = _entry(call).loaded()
    with served.engine.refusals:
        split = json_length(call.headers, call.body)
        request = json.read_object(call.body[:split])
        parameters, id = field(request, "parameters", dict, {}), field(request, "id", str, None)
        all_binary = field(parameters, "binary_data_output", bool, False)
        wanted = _read_wanted(request, all_binary)
        arrays = _read_inputs(request, np.frombuffer(call.body, np.uint8)[split:])
        inputs = models.checked(plan_for(served, parameters), arrays, wanted)
    outputs = select(models.run(served, inputs, [*wanted], parameters, call.wait), [*wanted])
    head = {"model_name": call.name, "model_version": models.VERSION} | ({"id": id} if id else {})
    return _write_outputs(head, outputs, [wanted.get(name, all_binary) for name in outputs])


def _objects(request: Document, key: str) -> list[Document]:
    items: list[Any] = field(request, key, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"`{key}` must be a list of objects")
    return items


def _read_wanted(request: Document, all_binary: bool) -> dict[str, bool]:
    """The outputs that are asked for, and whether each is to be binary."""
    wanted = {}
    for tensor in _objects(request, "outputs"):
        refuse_extensions(parameters := field(tensor, "parameters", dict, {}))
        wanted[field(tensor, "name", str)] = field(parameters, "binary_data", bool, all_binary)
    return wanted


def _read_inputs(request: Document, binary: Array) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for tensor in _objects(request, "inputs"):
        with reading(name := field(tensor, "name", str), arrays):
            arrays[name], binary = _read_input(tensor, binary)
    if len(binary):
        raise InputError(f"the body ends in {len(binary):,} bytes that belong to no input")
    return arrays


def _read_input(tensor: Document, binary: Array) -> tuple[Array, Array]:
    """The input's array, and the bytes that are left for the next inputs."""
    refuse_extensions(parameters := field(tensor, "parameters", dict, {}))
    dtype, sizes = read_type(field(tensor, "datatype", str)), field(tensor, "shape", list)
    if not all(type(size) is int for size in sizes):
        raise ValueError("`shape` must be a list of integers")
    shape = check_shape(dtype, sizes)
    if (size := field(parameters, "binary_data_size", int, None)) is None:
        array = json.read_array(field(tensor, "data", list), STRING if dtype == BYTES else dtype)
        if array.shape not in (shape, (math.prod(shape),)):
            raise ValueError(f"its `shape` is {sizes}, but its `data` has {list(array.shape)}")
        return array.reshape(shape), binary
    if "data" in tensor:
        raise ValueError("it has both `data` and `binary_data_size`; use one of them")
    if not 0 <= size <= len(binary):
        raise ValueError(f"`binary_data_size` is {size:,}, but {len(binary):,} bytes are left")
    return decode(dtype, shape, binary[:size]), binary[size:]


def _write_outputs(head: Document, outputs: Mapping[str, Array], binary: Sequence[bool]) -> Reply:
    tensors, contents = [], []
    for (name, array), is_binary in zip(outputs.items(), binary, strict=True):
        tensor: Document = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if is_binary:
            flat = array.reshape(-1)
            contents.append(
                pack_strings(flat) if flat.dtype == STRING else flat.view(np.uint8).data
            )
            tensor["parameters"] = {"binary_data_size": len(contents[-1])}
        else:
            tensor["data"] = array.reshape(-1)
        tensors.append(tensor)
    text = json.write(head | {"outputs": tensors})
    if not contents:
        return Reply([text])
    return Reply([text, *contents], headers={JSON_LENGTH: str(len(text))}, content_type=BINARY)


def _ready(call: Call) -> Reply:
    ready = call.repository.is_ready
    return Reply.of({"ready": ready}, HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE)


def _model_ready(call: Call) -> Reply:
    if not (entry := _entry(call)).is_ready:
        raise PipelineStopped(entry.refusal or models.RESTARTING)
    return Reply.of({"name": entry.name, "ready": True})


def _metadata(call: Call) -> Reply:
    return Reply.of(models.metadata(_entry(call).loaded().engine.plan))


def _config(call: Call) -> Reply:
    return Reply.of(models.config(_entry(call).loaded()) | {"max_batch_size": 0})


def _statistics(call: Call) -> Reply:
    return Reply.of(models.statistics(call.repository, call.name or "", call.version))


def _index(call: Call) -> Reply:
    only_ready = field(json.read_object(call.body or b"{}"), "ready", bool, False)
    return Reply.of(models.index(call.repository, only_ready))


def _load(call: Call) -> Reply:
    parameters = field(json.read_object(call.body or b"{}"), "parameters", dict, {})
    models.load(call.repository, call.name or "", parameters)
    return Reply.of({})


def _server(call: Call) -> Reply:
    return Reply.of(models.server_metadata("binary_tensor_data"))


def _list_of(required: list[str], **properties: object) -> Document:
    named = {"name": {"type": "string"}, "parameters": {"type": "object"}}
    items = {"type": "object", "required": ["name", *required], "properties": named | properties}
    return {"type": "array", "items": items}


_REQUEST = {
    "type": "object",
    "required": ["inputs"],
    "properties": {
        "id": {"type": "string"},
        "parameters": {"type": "object"},
        "inputs": _list_of(
            ["shape", "datatype"],
            shape={"type": "array", "items": {"type": "integer"}},
            datatype={"enum": sorted({*DATATYPES.values()})},
            data={"type": "array"},
        ),
        "outputs": _list_of([]),
    },
}
_INDEX = {"type": "object", "properties": {"ready": {"type": "boolean"}}}

# A name may have slashes, so the longer paths come first.
ROUTES = [
    Route("GET", "/v2", _server, "The server's name, version and extensions."),
    Route("GET", "/v2/health/live", lambda _: Reply.of({"live": True}), "Liveness.", None, True),
    Route("GET", "/v2/health/ready", _ready, "Readiness.", None, True),
    Route("POST", "/v2/repository/index", _index, "The pipelines and their states.", _INDEX),
    Route("POST", "/v2/repository/models/{name}/load", _load, "Reload a pipeline."),
    Route("GET", "/v2/models/stats", _statistics, "The counts of all pipelines."),
    *(
        Route(method, f"/v2/models/{{name}}{version}{end}", handler, summary, body)
        for method, end, handler, summary, body in [
            ("POST", "/infer", _infer, "Run a request.", _REQUEST),
            ("GET", "/ready", _model_ready, "A pipeline's readiness.", None),
            ("GET", "/config", _config, "A pipeline's configuration, as Triton has it.", None),
            ("GET", "/stats", _statistics, "A pipeline's counts.", None),
            ("GET", "", _metadata, "A pipeline's inputs and outputs.", None),
        ]
        for version in ("/versions/{version}", "")
    ),
]
