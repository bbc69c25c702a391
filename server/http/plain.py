"""Plain JSON: values by input name in, and values by output name out."""

from stageline.common.errors import InputError
from stageline.pipeline.runtime.calls import infer
from stageline.proto import json
from stageline.proto.kserve import reading
from stageline.server.http.routes import Call, Reply, Route


def _infer(call: Call) -> Reply:
    engine = call.repository.find(call.name).engine
    version, inputs = engine.version, {}
    with engine.refusals:
        if version.plan.decoder:
            raise InputError("this pipeline generates text; call /v1/chat/completions")
        if version.plan.state:
            raise InputError("this pipeline keeps `state`; use KServe's sequences, under /v2")
        for name, value in json.read_object(call.body).items():
            dtype = version.signature.spec(name[:1000]).dtype
            with reading(name):
                inputs[name] = json.read_array(value, dtype)
    result = infer(engine, inputs, call.wait)
    return Reply.of(dict(zip(result.keys(), result, strict=True)))


_BODY = {"type": "object", "description": "For each input by name, its value as nested lists."}

ROUTES = [
    Route("POST", "/infer", _infer, "Run a request through the only pipeline.", _BODY),
    Route("POST", "/infer/{name}", _infer, "Run a request through a pipeline.", _BODY),
]
