"""Plain JSON: values by input name in, and values by output name out."""

from functools import partial

from stageline.common.arrays import Inputs
from stageline.common.errors import InputError
from stageline.pipeline.runtime.calls import infer_from
from stageline.pipeline.runtime.version import Version
from stageline.proto import json
from stageline.proto.kserve import reading
from stageline.server.http.routes import Call, Reply, Route


def _infer(call: Call) -> Reply:
    result = infer_from(
        call.repository.find(call.name).engine, partial(_read, call.body), call.wait
    )
    return Reply.of(dict(zip(result.keys(), result, strict=True)))


def _read(body: bytes, version: Version) -> Inputs:
    if version.plan.decoder:
        raise InputError("this pipeline generates text; call /v1/chat/completions")
    if version.plan.state:
        raise InputError("this pipeline keeps `state`; use KServe's sequences, under /v2")
    inputs = {}
    for name, value in json.read_object(body).items():
        dtype = version.signature.spec(name[:1000]).dtype
        with reading(name):
            inputs[name] = json.read_array(value, dtype)
    return inputs


_BODY = {"type": "object", "description": "For each input by name, its value as nested lists."}

ROUTES = [
    Route("POST", "/infer", _infer, "Run a request through the only pipeline.", _BODY),
    Route("POST", "/infer/{name}", _infer, "Run a request through a pipeline.", _BODY),
]
