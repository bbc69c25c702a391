"""The JSON Schema of `pipeline.yaml`, for editors. It errs on the side of accepting."""

import ast
import inspect
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from stageline.pipeline.config import keys as config
from stageline.pipeline.config import values
from stageline.pipeline.core.backends import BACKENDS


def _text(*examples: str, numbers: bool = False) -> JsonSchemaValue:
    kind = ["string", "number"] if numbers else "string"
    return {"type": kind, "examples": list(examples)} if examples else {"type": kind}


def _or_list(item: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _any_case(letter: re.Match[str]) -> str:
    return f"[{letter[0]}{letter[0].upper()}]"


_DEVICE = _text(*BACKENDS, "cuda:0") | {
    "pattern": re.sub("[a-z]", _any_case, f"^({values.DEVICE_PATTERN})$")
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
_PARSED: dict[Callable[..., Any], JsonSchemaValue] = {
    values.parse_device: _DEVICE,
    values.parse_duration: _text("500ms", "30s", "10m", numbers=True),
    values.parse_cores: _or_list(_text("0-3", numbers=True)),
    values.parse_replicas: {"type": ["integer", "array"], "minimum": 1, "items": _DEVICE},
    values.parse_ray_address: _text("auto"),
    values.parse_plain: {},
    values.parse_fill: {"type": ["number", "boolean", "string"]},
    config.parse_sample: {"type": ["string", "object"]},
}


class _Generator(GenerateJsonSchema):
    """A schema generator that accepts values as an editor types them.

    An editor reads `191` as a number and `off` as text, where we take each as it is meant.
    """

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """pydantic leaves the bounds of a value that we parse under its own names for them."""
        return {_BOUNDS.get(key, key): v for key, v in super().generate_inner(schema).items()}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return _text(numbers=True)

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"enum": [True, False, "on", "off", "yes", "no"]}

    def function_plain_schema(self, schema: Any) -> JsonSchemaValue:
        return dict(_PARSED.get(schema["function"]["function"], _text()))

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        inner = self.generate_inner(schema["schema"])
        if schema["function"]["function"] is config.named:
            return {"anyOf": [_text("QNNExecutionProvider"), inner]}
        is_listed = schema["function"]["function"] is config.listed
        return _or_list(inner["items"]) if is_listed else inner

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """A key that has a default may be left empty."""
        return self.nullable_schema(schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _descriptions(section: type[config.Section]) -> dict[str, object]:
    """pydantic's `use_attribute_docstrings` does the same, but slows every start by doing so."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        ast.unparse(key.target): ast.literal_eval(text.value)
        for key, text in pairwise(ast.iter_child_nodes(definition))
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def schema() -> JsonSchemaValue:
    whole = config.Config.model_json_schema(schema_generator=_Generator)
    for section in whole, *whole["$defs"].values():
        section["additionalProperties"] = False
        descriptions = _descriptions(getattr(config, section.pop("title")))
        for key, value in section["properties"].items():
            value["description"] = descriptions[key]
    return {"$schema": _Generator.schema_dialect, "title": "Stageline pipeline", **whole}
