"""The parts of a Plan as JSON, and back. No other class can be named, so reading runs no code."""

import base64
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from stageline.common.arrays import named_type, type_name
from stageline.pipeline.core import plan, state

_CLASSES: dict[str, Any] = {
    name: each for name, each in (vars(plan) | vars(state)).items() if is_dataclass(each)
}


def to_plain(value: Any) -> Any:
    """What JSON lacks becomes an object whose one key is its kind."""
    if isinstance(value, list):
        return [*map(to_plain, value)]
    if type(value) is tuple:
        return {"tuple": to_plain([*value])}
    if isinstance(value, dict):
        return {"dict": to_plain([[*item] for item in value.items()])}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.dtype):
        return {"dtype": type_name(value)}
    if isinstance(value, np.generic):
        return value.item()
    if (kind := type(value).__name__) in _CLASSES:
        return {kind: {each.name: to_plain(getattr(value, each.name)) for each in fields(value)}}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"a {kind} has no plain form")


def from_plain(plain: Any) -> Any:
    if isinstance(plain, list):
        return [*map(from_plain, plain)]
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    match kind:
        case "tuple":
            return tuple(from_plain(content))
        case "dict":
            return dict(from_plain(content))
        case "bytes":
            return base64.b64decode(content)
        case "dtype":
            return named_type(content)
    return _CLASSES[kind](**{name: from_plain(each) for name, each in content.items()})
