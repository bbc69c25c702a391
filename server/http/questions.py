"""From the JSON of OpenAI's requests to questions. What would change an answer is never ignored."""

from collections.abc import Collection, Mapping
from typing import Any

from stageline.common.errors import InputError, suggest
from stageline.common.generation import Prompt, Question
from stageline.proto.json import field

Request = Mapping[str, Any]

_COMPLETION_TOKENS = 16  # OpenAI's default, like a temperature of 1

# JSON schemas of the parameters that count, besides the prompt.
SETTINGS: dict[str, Any] = {
    "model": {"type": "string"},
    "max_tokens": {"type": "integer", "minimum": 1},
    "max_completion_tokens": {"type": "integer", "minimum": 1},
    "temperature": {"type": "number", "minimum": 0, "default": 1},
    "top_p": {"type": "number", "minimum": 0, "maximum": 1},
    "top_k": {"type": "integer", "minimum": 0},
    "seed": {"type": "integer"},
    "stop": {"type": ["string", "array"], "items": {"type": "string"}},
    "ignore_eos": {"type": "boolean"},
    "stream": {"type": "boolean"},
    "stream_options": {"type": "object", "properties": {"include_usage": {"type": "boolean"}}},
}

# These have no bearing on an answer.
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}

# Clients send these unasked, with values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    **{key: [1] for key in ("n", "best_of", "repetition_penalty", "repeat_penalty")},
    **{key: [0] for key in ("frequency_penalty", "presence_penalty", "min_p", "top_logprobs")},
    **{key: [False] for key in ("logprobs", "echo")},
    **{key: [[]] for key in ("tools", "functions")},
    **{key: ["none", "auto"] for key in ("tool_choice", "function_call")},
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
}


class Unsupported(InputError):
    """A parameter that cannot be heeded."""

    def __init__(self, parameter: str, advice: str = "leave it out") -> None:
        self.parameter = parameter[:100]
        super().__init__(f"`{self.parameter}` is not supported; {advice}")


def refuse_others(request: Request, heeded: Collection[str]) -> None:
    for key, value in request.items():
        if value is None or key in heeded or key in _BOOKKEEPING:
            continue
        if key not in _NEUTRAL:
            raise Unsupported(key, suggest(key[:100], heeded))
        # To Python, False is 0. But `logprobs: 0` asks for something.
        if not any(value == n and (value is False) == (n is False) for n in _NEUTRAL[key]):
            raise Unsupported(key)


def read_chat(request: Request) -> Question:
    refuse_others(request, ["messages", *SETTINGS])
    return _question(request, [*map(_message, field(request, "messages", list))], None)


def read_completion(request: Request) -> Question:
    refuse_others(request, ["prompt", *SETTINGS])
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InputError("`prompt` has several prompts; send a request for each")
        (prompt,) = prompt
    if isinstance(prompt, str) or (type(prompt) is list and all(type(e) is int for e in prompt)):
        return _question(request, prompt, _COMPLETION_TOKENS)
    raise InputError("`prompt` must be a string, or a list of token ids")


def _question(request: Request, prompt: Prompt, max_tokens: int | None) -> Question:
    given = {key: value for key, value in request.items() if value is not None}
    limits = [given[key] for key in ("max_tokens", "max_completion_tokens") if key in given]
    if limits[1:] and limits[0] != limits[1]:
        raise InputError("`max_tokens` and `max_completion_tokens` differ; give one of them")
    if isinstance(stop := given.get("stop"), dict):
        raise InputError("`stop` must be a string, or a list of strings")
    return Question.of(
        prompt,
        limits[0] if limits else max_tokens,
        given.get("temperature", 1),
        given.get("top_p", 1),
        given.get("top_k", 0),
        given.get("seed"),
        stop or None,
        field(given, "ignore_eos", bool, False),
    )


def _message(given: object) -> dict[str, str]:
    """A client that sends an earlier answer back leaves its empty fields in."""
    if not isinstance(given, dict):
        raise InputError("each of `messages` must be an object with `role` and `content`")
    if others := [key for key, value in given.items() if value and key not in ("role", "content")]:
        raise Unsupported(f"messages[].{others[0]}")
    role, content = field(given, "role", str), given.get("content")
    if role not in ("system", "developer", "user", "assistant"):
        raise InputError(f"a `role` is system, developer, user or assistant, not {role!r:.40}")
    text = "\n".join(map(_part, content)) if type(content) is list else field(given, "content", str)
    return {"role": "system" if role == "developer" else role, "content": text}


def _part(given: object) -> str:
    if not isinstance(given, dict) or given.get("type") != "text":
        raise Unsupported("messages[].content", "give only parts of the type `text`")
    text: str = field(given, "text", str)
    return text
