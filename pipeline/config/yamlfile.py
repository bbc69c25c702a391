"""Reads YAML into dicts, lists, text and bytes, and remembers the line that each value stood on.

Scalars stay exactly as typed, and the configuration decides what each one means. YAML's own
guesses would turn a stage named `no` into False and a tensor named `1.10` into 1.1.
"""

import base64
import re
from pathlib import Path

import yaml

from stageline.common.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 40
MAX_VALUES = 200_000  # this and the next are counted with aliases expanded
MAX_TEXT = 8 << 20

_TOO_MUCH = f"over {MAX_DEPTH} levels, {MAX_VALUES:,} values or {MAX_TEXT >> 20} MiB of text"

_HINTS = (  # these explain what is at or just before a syntax error
    (rb"\t", "YAML does not allow a tab here; use spaces"),
    (rb"\xc2\xa0", "there is a no-break space here or on the line before; type a plain one"),
    (rb"```", "remove the Markdown fence, ```"),
)

Place = tuple[str | int, ...]


class Unquoted(str):
    """Text that had no quotes, and so may have been meant as a number."""


class YamlFile:
    """A file's data, and the line of each value."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Place, int] = {}
        self._values = self._text = 0
        self.data = self._convert(self._compose(), ())

    def locate(self, place: Place) -> str:
        """`file:line` of a value, or of the nearest thing around it that is in the file."""
        while place and place not in self._lines:
            place = place[:-1]
        return f"{self._path}:{self._lines.get(place, 1)}"

    def _compose(self) -> yaml.Node | None:
        try:
            with self._path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path.absolute()}: {error.strerror}") from error
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{self._path} is over 1 MiB; put large samples in an .npz file")
        if max(content.count(b","), content.count(b"\n")) > MAX_VALUES:  # parsing would take long
            raise ConfigError(f"{self._path} has {_TOO_MUCH}")
        try:
            root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, [error.context, error.problem]))
            near = b"\n".join(content.split(b"\n")[max(0, line - 2) : line])
            problem = next((hint for sign, hint in _HINTS if re.search(sign, near)), problem)
            raise ConfigError(f"{self._path}:{line}: {problem}") from error
        except yaml.YAMLError as error:
            raise ConfigError(f"{self._path} is not text; save it as UTF-8") from error
        except RecursionError:
            raise ConfigError(f"{self._path} has {_TOO_MUCH}") from None
        return root

    def _convert(self, node: yaml.Node | None, place: Place) -> object:
        if node is None:
            return None
        self._values += 1
        self._text += len(node.value)
        if len(place) > MAX_DEPTH or self._values > MAX_VALUES or self._text > MAX_TEXT:
            raise self._error(node, _TOO_MUCH)
        if node.tag.endswith(":null"):
            return None
        self._lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*place, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, place)
        if node.tag.endswith(":binary"):
            return self._convert_binary(node)
        return node.value if getattr(node, "style", None) else Unquoted(node.value)

    def _convert_binary(self, node: yaml.Node) -> bytes:
        try:
            return base64.b64decode("".join(node.value.split()), validate=True)
        except ValueError as error:
            raise self._error(node, f"`!!binary` takes base64: {error}") from error

    def _convert_mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, object]:
        mapping: dict[str, object] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text")
            if key.value in lines:
                raise self._error(key, f"{key.value!r} is already given on line {lines[key.value]}")
            lines[key.value] = self._lines[*place, key.value] = key.start_mark.line + 1
            name = key.value if key.style else Unquoted(key.value)
            mapping[name] = self._convert(value, (*place, key.value))
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._error(node, "'<<' takes a mapping or a list of mappings")
            mapping = defaults | mapping
        return mapping

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}:{node.start_mark.line + 1}: {problem}")
