"""From a YAML file or a dict to a `Config`, or to one message that says where it is wrong."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stageline.pipeline.config import Config
from stageline.pipeline.yamlfile import Place, YamlFile
from stageline.proto.errors import ConfigError

Source = str | os.PathLike[str] | Mapping[str, Any]


def configure(source: Source) -> Config:
    if isinstance(source, Mapping):
        return _validate(dict(source), Path.cwd(), lambda _: "configuration")
    path = Path(os.path.expanduser(source))
    if path.suffix == ".onnx":
        raise ConfigError(f"{path} is a model; give a YAML file with the line `model: {path}`")
    file = YamlFile(path)
    return _validate(file.data, path.absolute().parent, file.locate)


def _validate(data: object, folder: Path, locate: Callable[[Place], str]) -> Config:
    try:
        return Config.model_validate(data, context={"folder": folder})
    except ValidationError as errors:
        error = errors.errors()[0]
    place = (*error["loc"], *error.get("ctx", {}).get("place", ()))
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "missing":
        problem = "is missing"
    elif error["type"] not in ("key", "value_error"):
        problem += f"; found {'nothing' if error['input'] is None else repr(error['input']):.80}"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    raise ConfigError(": ".join(filter(None, [locate(place), key.removeprefix("."), problem])))
