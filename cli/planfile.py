"""The configuration that `plan` starts from, and the YAML that it writes.

In between, each path that was relative is an absolute `Path`. So the keys mean the same in any
folder, and such a path is written relative to wherever the new file lies.
"""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stageline.common.arrays import Shape
from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import BUNDLE_SUFFIX, configure
from stageline.pipeline.config.keys import EXTENSIONS, Config, Function, Section, listed
from stageline.pipeline.config.values import parse_plain
from stageline.pipeline.config.yamlfile import MAX_BYTES, Unquoted
from stageline.pipeline.core.hub import is_url
from stageline.pipeline.graph.decoder import find_decoder
from stageline.pipeline.graph.model import Model, load_model
from stageline.pipeline.planner.sample import Sampler

SUFFIXES = ".yaml", ".yml"

_ROOM = 32 << 10  # bytes, for the keys and comments that are added


class Flags(NamedTuple):
    """The flags that stand for keys."""

    shapes: Mapping[str, Shape] = {}
    sample_file: Path | None = None
    generate: Mapping[str, int] = {}
    token_file: Path | None = None
    ca: Path | None = None


class _Quoted(str):
    """Text that must not be taken for a number."""


def is_config(source: str) -> bool:
    return not is_url(source) and source.lower().endswith((*SUFFIXES, BUNDLE_SUFFIX))


def read_config(source: str, flags: Flags) -> Config:
    """A model alone is a configuration with nothing but that."""
    if is_config(source):
        config = configure(source)
        if config.bundle:
            raise ConfigError("a bundle's cuts are settled; plan the file that it was built from")
        anchored = _anchored(config.given, config)
        if len(_dump(_relative(anchored, Path()), flow=None).encode()) > MAX_BYTES - _ROOM:
            raise ConfigError(f"{source} would be over 1 MiB as planned; put its sample in an .npz")
        return configure(_with_flags(anchored, flags, source))
    keys = {"model": source if is_url(source) else Path(os.path.expanduser(source)).absolute()}
    return configure(_with_flags(keys, flags, source))


def settle_inputs(config: Config) -> Config:
    """Add `generate` or `shapes` to a lone model. A decoder given inputs gets no `generate`."""
    if config.generate or config.sample:
        return config
    model = load_model(config.model or "")
    if not config.shapes and _is_decoder(model):
        return configure(config.given | {"generate": {}})
    sample = Sampler.of(config).whole(model.inputs)
    return configure(config.given | {"shapes": {n: list(a.shape) for n, a in sample.items()}})


def render(keys: Mapping[str, Any], notes: Sequence[str], folder: Path) -> str:
    """As a file in `folder`, with one of the `notes` above each stage."""
    text = ""
    for key, value in _relative(keys, folder).items():
        if key != "stages":
            text += _dump({key: value}, flow=None if isinstance(value, dict | list) else False)
            continue
        text += "stages:\n"
        for stage, note in zip(value, notes, strict=True):
            line = _dump(stage, flow=True)
            entry = f"- {line}" if line.count("\n") == 1 else _dump([stage], flow=None)
            text += f"# {note}\n" * bool(note) + entry
    return text


def as_json(value: object) -> object:
    """Text that was typed as a number is one, and bytes are in base64."""
    if isinstance(value, dict):
        return {key: as_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(as_json, value)]
    if isinstance(value, Unquoted):
        with suppress(ValueError):
            if json.dumps(typed := json.loads(value), allow_nan=False) == value:
                return typed
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, Path) else value


def _with_flags(keys: dict[str, Any], flags: Flags, source: str) -> dict[str, Any]:
    if flags.generate and (flags.shapes or flags.sample_file):
        raise ConfigError(
            "--max-context and --max-sequences are for `generate`, which makes the model's inputs "
            "itself; remove them, or --shape and --sample"
        )
    keys = dict(keys)

    def add(flag: str, value: object, *place: str) -> None:
        section = keys
        if len(place) > 1:
            section = keys[place[0]] = dict(keys.get(place[0]) or {})
        if section.get(place[-1]) is not None:
            raise ConfigError(f"{flag}: {source} has `{'.'.join(place)}` already; remove either")
        section[place[-1]] = value

    for name, shape in flags.shapes.items():
        add("--shape", list(shape), "shapes", name)
    if flags.sample_file:
        add("--sample", flags.sample_file.absolute(), "sample")
    for key, limit in flags.generate.items():
        add(f"--{key.replace('_', '-')}", limit, "generate", key)
    for key, file in ("token_file", flags.token_file), ("ca", flags.ca):
        if file and keys.get("workers"):  # otherwise, only a layout that has a host gets them
            add(f"--{key.replace('_', '-')}", file.absolute(), "workers", key)
    return keys


def _is_decoder(model: Model) -> bool:
    try:
        find_decoder(model)
    except ConfigError:
        return False
    return True


def _anchored(given: Any, read: object) -> Any:
    """`given` is as it was typed, and `read` what the configuration has made of it."""
    if isinstance(given, dict):
        values = dict(read) if isinstance(read, Section) else {}
        return {_as_typed(key): _anchored(value, values.get(key)) for key, value in given.items()}
    if isinstance(given, list):
        alike = isinstance(read, list) and len(read) == len(given)
        return [*map(_anchored, given, listed(read) if alike else [None] * len(given))]
    if not isinstance(given, str):
        return given
    read = read[0] if isinstance(read, list) and len(read) == 1 else read
    if isinstance(read, Function):
        read = Path(f"{read.path}:{read.name}")
    elif isinstance(read, str) and os.path.isabs(read) and read != given:  # noqa: PTH117
        read = Path(read)  # a model, which is text since it may be a URL
    if isinstance(read, Path) and not given.startswith(("/", "~")) and given not in EXTENSIONS:
        return read
    return given if isinstance(given, Unquoted) else _Quoted(given)


def _as_typed(key: object) -> object:
    """Under `params`, a key without quotes may be a number."""
    is_quoted = type(key) is str and not isinstance(parse_plain(Unquoted(key)), str)
    return _Quoted(key) if is_quoted else key


def _relative(value: Any, folder: Path) -> Any:
    if isinstance(value, Mapping):
        return {key: _relative(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [_relative(each, folder) for each in value]
    if not isinstance(value, Path):
        return value
    # Links to folders are kept where `..` leads to the same place with them.
    ways = (
        os.path.relpath(parent / value.name, start)
        for start in (folder.absolute(), folder.resolve())
        for parent in (value.parent, value.parent.resolve())
    )
    way = next(each for each in ways if (folder / each).parent.resolve() == value.parent.resolve())
    return f"./{way}" if way.startswith("~") else way


class _Dumper(yaml.SafeDumper):
    """It writes text as it was typed, with quotes or without, since that can decide its type."""

    def represent_unquoted(self, text: Unquoted) -> yaml.Node:
        tag = self.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        return self.represent_scalar(tag, str(text))

    def represent_quoted(self, text: _Quoted) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), '"')

    def ignore_aliases(self, data: object) -> bool:
        return True  # the file is dumped in parts, whose anchors would clash


_Dumper.add_representer(Unquoted, _Dumper.represent_unquoted)
_Dumper.add_representer(_Quoted, _Dumper.represent_quoted)


def _dump(data: object, flow: bool | None) -> str:
    return yaml.dump(
        data,
        Dumper=_Dumper,
        default_flow_style=flow,
        sort_keys=False,
        allow_unicode=True,
        width=100,
    )
