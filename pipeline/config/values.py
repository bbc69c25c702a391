"""The small languages of the configuration: durations, cores, devices and addresses.

Each parser takes text as it was typed, or the matching Python value, and raises ValueError.
"""

import ipaddress
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stageline.pipeline.config.yamlfile import Unquoted
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.plan import Device

DEVICE_PATTERN = "|".join(kind + "(:[0-9]+)?" * each.is_gpu for kind, each in BACKENDS.items())
_SECONDS = {"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_MAX_SECONDS = 365 * 24 * 3600


def parse_duration(value: object) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)", _text(value))
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"{value!r} is not a duration; write 500ms, 30s, 10m, 2h or seconds")
    seconds = float(match[1]) * _SECONDS[match[2]]
    if seconds > _MAX_SECONDS:
        raise ValueError(f"{value!r} is too long; the limit is a year")
    return seconds


def parse_cores(value: object) -> tuple[int, ...]:
    """Core numbers, as `taskset -c` takes them. A lone number is that core, not a count."""
    parts = value if isinstance(value, list | tuple | range | set) else [value]
    cores: set[int] = set()
    for part in ",".join(map(_text, parts)).split(","):
        match = re.fullmatch(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise ValueError(f"{value!r} is not a set of cores; write 2, 0-3 or [0-1, 4]")
        cores.update(span)
    return tuple(sorted(cores))


def parse_device(
    value: object, *, advice: str = ", and put several in brackets: [cuda, cpu]"
) -> Device:
    text = re.sub(r"\s*:\s*", ":", _text(value))
    if not re.fullmatch(DEVICE_PATTERN, text):
        forms = (kind + "[:N]" * each.is_gpu for kind, each in BACKENDS.items())
        raise ValueError(f"{value!r} is not a device; write {either(forms)}{advice}")
    kind, _, index = text.partition(":")
    return Device(kind, int(index or 0))


def parse_fill(value: object) -> float:
    """What an input is padded with. A whole number stays exact."""
    text = {"true": "1", "false": "0"}.get(_text(value), _text(value).replace(".inf", "inf"))
    with suppress(ValueError):
        if not math.isnan(number := float(text)):
            return int(text) if text.lstrip("+-").isdecimal() else number
    raise ValueError(f"{value!r} is not a number to pad with")


def parse_plain(value: object) -> Any:
    """A value for users' code. What had no quotes is a number or a bool if it looks like one."""
    if isinstance(value, dict):
        return {parse_plain(key): parse_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(parse_plain, value))
    if isinstance(value, Unquoted):
        return _unquoted(str(value))
    if isinstance(value, str):
        return str(value)
    if value is None or type(value) in (bool, int, float):
        return value
    raise ValueError(f"expected text, numbers, bools, or lists and dicts, not {value!r:.60}")


def _unquoted(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,30})", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\.inf|Infinity)|\.nan|NaN", text):
        return float(text.replace(".", ""))
    is_float = re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text)
    return float(text) if is_float else text


def parse_named_shape(value: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=\s*((?:\d+\s*[xX,]\s*)*\d+)?\s*", value)
    if not match:
        raise ValueError(f"{value!r} is not NAME=SIZES, such as data=1x3x224x224")
    return match[1].strip(), tuple(map(int, re.findall(r"\d+", match[2] or "")))


def parse_replicas(value: object) -> int | list[Device]:
    if isinstance(value, list | tuple) and value:
        return list(map(parse_device, value))
    if not re.fullmatch(r"[1-9]\d{0,5}", _text(value)):
        raise ValueError(f"{value!r} is neither a count from 1 up nor a list like [cuda:0, cuda:1]")
    return int(_text(value))


@dataclass(frozen=True)
class TcpAddress:
    """A host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


@dataclass(frozen=True)
class UnixAddress:
    """The path of a Unix socket."""

    path: str
    is_local = True

    def __str__(self) -> str:
        return f"unix:{self.path}"


def parse_tcp_address(value: object) -> TcpAddress:
    match = re.fullmatch(
        r"(?:\[([0-9a-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)):(\d{1,5})", _text(value)
    )
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{value!r} is not HOST:PORT, such as 127.0.0.1:50051")
    return TcpAddress(match[1] or match[2], int(match[3]))


def parse_address(value: object) -> TcpAddress | UnixAddress:
    match = re.fullmatch(r"unix:(?://)?(.+)", str(value).strip())
    return UnixAddress(match[1]) if match else parse_tcp_address(value)


def parse_ray_address(value: object) -> str:
    """Ray's `local` is left out, as it would start a cluster."""
    try:
        return "auto" if _text(value) == "auto" else str(parse_tcp_address(value))
    except ValueError:
        raise ValueError(f"{value!r} is neither `auto` nor the head's HOST:PORT") from None


def either(choices: Iterable[str]) -> str:
    """Such as "a, b or c"."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def _text(value: object) -> str:
    return str(value).strip().lower()
