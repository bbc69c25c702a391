"""The OpenAPI description of all routes, with each pipeline's own inputs and outputs."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from urllib.parse import quote

from stageline.common.arrays import BYTES
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.proto.json import NOT_FINITE
from stageline.server.http.routes import JSON, Route
from stageline.server.models import Document

_NUMBER = {"anyOf": [{"type": "number"}, {"enum": NOT_FINITE}]}
_OTHERS = {"i": "integer", "u": "integer", "b": "boolean", "O": "string", "S": "string"}
_TIMEOUT = {
    "name": "timeout",
    "in": "query",
    "description": "Seconds.",
    "schema": {"type": "number"},
}


def describe(routes: Iterable[Route], plans: Iterable[Plan], has_token: bool) -> Document:
    paths = {route.path: {route.method.lower(): _operation(route)} for route in routes}
    for plan in plans:
        if not (plan.decoder or plan.state):
            operation = paths["/infer"]["post"] | {
                "summary": f"Run a request through {plan.name}.",
                "requestBody": _content(_tensors(plan.given)),
                "responses": _responses(_tensors(plan.returned)),
            }
            paths[f"/infer/{quote(plan.name, safe='')}"] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stageline", "version": version("stageline")},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if has_token else [],
    }


def _operation(route: Route) -> Document:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in ("name", "version")
        if f"{{{name}}}" in route.path
    ]
    operation = {"summary": route.summary, "parameters": parameters, "responses": _responses({})}
    if route.body:
        operation |= {"parameters": [*parameters, _TIMEOUT], "requestBody": _content(route.body)}
    return operation | ({"security": []} if route.is_health else {})


def _content(schema: object) -> Document:
    return {"content": {JSON: {"schema": schema}}}


def _responses(schema: Document) -> Document:
    error = {"type": "object", "required": ["error"]}
    return {
        "200": {"description": "The answer.", **_content(schema)},
        "default": {"description": "What went wrong.", **_content(error)},
    }


def _tensors(specs: Sequence[TensorSpec]) -> Document:
    properties = {spec.name: _tensor(spec) | {"description": str(spec)} for spec in specs}
    required = [spec.name for spec in specs if not spec.optional]
    return {"type": "object", "required": required, "properties": properties}


def _tensor(spec: TensorSpec) -> Document:
    if spec.shape is None:
        return {}
    schema: Document = _NUMBER if spec.dtype.kind == "f" else {"type": _OTHERS[spec.dtype.kind]}
    schema = schema | ({"contentEncoding": "base64"} if spec.dtype == BYTES else {})
    for size in reversed(spec.shape):
        schema = {"type": "array", "items": schema}
        schema |= {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
    return schema
