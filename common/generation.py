"""What `generate` takes and yields, the same in one program and over gRPC."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from stageline.common.errors import InputError

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
FinishReason = Literal["stop", "length"]

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_INT64 = 2**63 - 1
_PROMPTS = "a prompt is text, a list of token ids, or a list of messages with `role` and `content`"


class Token(NamedTuple):
    """One token of an answer. The texts of all of them join to the answer."""

    id: int
    text: str
    finish_reason: FinishReason | None = None  # on the last one


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    content: str


@dataclass(frozen=True)
class Question:
    """The arguments of one `generate`, checked as far as that needs no model."""

    text: str | None = None  # the prompt is exactly one of these three
    ids: tuple[int, ...] = ()
    messages: tuple[Message, ...] = ()
    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        ignore_eos: bool = False,
    ) -> Self:
        """Raises InputError."""
        return cls(
            *_prompt(prompt),
            None if max_tokens is None else _integer("max_tokens", max_tokens, 1),
            _number("temperature", temperature, math.inf),
            _number("top_p", top_p, 1),
            _integer("top_k", top_k, 0),
            None if seed is None else _integer("seed", seed, -_INT64 - 1),
            _stops(stop),
            bool(ignore_eos),
        )


def _prompt(prompt: Any) -> tuple[str | None, tuple[int, ...], tuple[Message, ...]]:
    if isinstance(prompt, str):
        return _text("the prompt", prompt), (), ()
    if isinstance(prompt, Mapping | bytes | bytearray | set) or not isinstance(prompt, Iterable):
        raise InputError(f"{_PROMPTS}, not {type(prompt).__name__}")
    if not (items := list(prompt)):
        raise InputError("the prompt is empty; give at least one token or message")
    if isinstance(items[0], Mapping):
        return None, (), tuple(_message(i, item) for i, item in enumerate(items))
    if isinstance(items[0], str | list):
        raise InputError(f"{_PROMPTS}; for several prompts, call generate() once for each")
    return None, tuple(_integer("a token id", item, 0) for item in items), ()


def _message(index: int, given: object) -> Message:
    if not isinstance(given, Mapping) or given.keys() != set(Message._fields):
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise InputError(f"message {index} must have just `role` and `content`, not {found}")
    return Message(*(_text(f"the {key} of message {index}", given[key]) for key in Message._fields))


def _text(name: str, given: object) -> str:
    if not isinstance(given, str):
        raise InputError(f"{name} must be text, not {type(given).__name__}")
    try:
        given.encode()
    except UnicodeError as error:
        raise InputError(f"{name} is not valid Unicode: {error}") from error
    return given


def _stops(given: Any) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    listed = given if several else [] if given is None else [given]
    stops = tuple(_text("a stop string", each) for each in listed)
    if len(stops) > MAX_STOPS or not all(0 < len(each) <= MAX_STOP_LENGTH for each in stops):
        raise InputError(
            f"`stop` takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH:,} characters"
        )
    return stops


def _integer(name: str, given: Any, least: int) -> int:
    try:
        if not isinstance(given, bool) and least <= (value := operator.index(given)) <= _INT64:
            return value
    except TypeError:
        pass
    span = f"from {least} up" if least >= 0 else "of 64 bits"
    raise InputError(f"{name} must be an integer {span}, not {given!r:.40}")


def _number(name: str, given: Any, most: float) -> float:
    try:
        if not isinstance(given, bool) and math.isfinite(given) and 0 <= given <= most:
            return float(given)
    except (TypeError, OverflowError):
        pass
    span = "up" if most == math.inf else f"to {most:g}"
    raise InputError(f"{name} must be a number from 0 {span}, not {given!r:.40}")
