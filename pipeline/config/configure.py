"""From a YAML file, a bundle or a dict to a `Config`, or to a message that says what is wrong."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stageline.common.errors import ConfigError, suggest
from stageline.pipeline.bundle.manifest import read_config
from stageline.pipeline.config.keys import Config, stages_of, without_empty
from stageline.pipeline.config.yamlfile import Place, YamlFile
from stageline.pipeline.core.hub import is_url

Source = str | os.PathLike[str] | Mapping[str, Any]
Locate = Callable[[Place], str]

BUNDLE_SUFFIX = ".stageline"

_SETTLED = "this is settled in the bundle; build it again to change it"


def configure(source: Source) -> Config:
    if isinstance(source, Mapping):
        return _validate(dict(source), Path.cwd(), lambda _: "configuration")
    path = Path(os.path.expanduser(source))
    if path.suffix in (".onnx", ".ort") or is_url(str(source)):
        raise ConfigError(f"{source} is a model; give a YAML file with the line `model: {source}`")
    if path.suffix == BUNDLE_SUFFIX:
        return _validate({"model": path.absolute()}, path.absolute().parent, lambda _: str(path))
    file = YamlFile(path)
    config = _validate(file.data, path.absolute().parent, file.locate)
    config._file = path.absolute()
    return config


def reread(config: Config) -> Config:
    """From the same file, or the same keys."""
    if config.file:
        return configure(config.file)
    keys, folder = config._origin
    return _validate(keys, folder, lambda _: "configuration")


def _over_bundle(bundled: dict[str, Any], given: dict[str, Any], where: Locate) -> dict[str, Any]:
    """The given keys take the place of the bundle's, within sections and stages too."""
    keys = dict(bundled)
    _check_same_sequences(bundled, given, where)
    for key, value in without_empty(given).items():
        if key in ("outputs", "ops") or (key == "rebalance" and value is not None):
            raise ConfigError(f"{where((key,))}: {key}: {_SETTLED}")
        if key not in ("model", "devices", "stages") and (key, value) != ("generate", None):
            both = isinstance(value, dict) and isinstance(keys.get(key), dict)
            is_section = both and key not in ("sample", "shapes")
            keys[key] = keys[key] | without_empty(value) if is_section else value
    if bundled.get("weights") and not keys["weights"]:
        raise ConfigError(f"{where(('weights',))}: weights: the bundle has none; name their file")
    stages = keys["stages"] = [
        stage | {"name": stage.get("name") or f"stage{i}"} for i, stage in enumerate(keys["stages"])
    ]
    names = [stage["name"] for stage in stages]
    for i, changes in enumerate(stages_of(given)):
        here = f"{where(('stages', i))}: stages[{i}]"
        if not isinstance(changes, dict):
            raise ConfigError(f"{here}: expected keys, but found {changes!r}")
        changes = without_empty(changes)
        if (name := changes.get("name", names[i] if i < len(names) else "")) not in names:
            raise ConfigError(f"{here}: the bundle has no such stage; {suggest(str(name), names)}")
        if settled := changes.keys() & {"until", "model", "python", "params", "inputs"}:
            raise ConfigError(f"{here}.{min(settled)}: {_SETTLED}")
        stages[names.index(name)].update(changes)
    return keys


def _check_same_sequences(bundled: dict[str, Any], given: dict[str, Any], where: Locate) -> None:
    """What a bundle keeps for its sequences is settled, though the limits on them are not."""
    for key, settled in ("state", "tensors"), ("generate", "tokenizer"):
        if key not in given:
            continue
        if _is_on(given, key) != _is_on(bundled, key):
            raise ConfigError(f"{where((key,))}: {key}: {_SETTLED}")
        if isinstance(given[key], dict) and given[key].get(settled) is not None:
            raise ConfigError(f"{where((key, settled))}: {key}.{settled}: {_SETTLED}")


def _is_on(keys: dict[str, Any], key: str) -> bool:
    return key in keys and (keys[key] is not None or key == "generate")


def _validate(data: object, folder: Path, locate: Locate) -> Config:
    bundle, origin = None, (data, folder)
    if isinstance(data, dict) and str(data.get("model")).endswith(BUNDLE_SUFFIX):
        bundle = folder / os.path.expanduser(data["model"])
        data = _over_bundle(read_config(bundle), data, locate)
    try:
        config = Config.model_validate(data, context={"folder": folder})
        assert isinstance(data, dict)
        config._given, config._bundle, config._origin = data, bundle, origin
        return config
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
