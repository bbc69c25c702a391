"""Converts what `generate` takes and yields to messages, and back."""

from collections.abc import Iterable
from typing import Any

from stageline.common.errors import InputError
from stageline.common.generation import Prompt, Question, Token
from stageline.proto import pipeline_pb2 as pb

MAX_IDS = 1 << 20  # no context is longer, and each id takes Python a moment to check


def write_question(question: Question) -> pb.GenerateRequest:
    messages: Any = [message._asdict() for message in question.messages]
    return pb.GenerateRequest(**vars(question) | {"messages": messages})


def read_question(request: pb.GenerateRequest) -> Question:
    """Raises InputError."""

    def optional(field: Any, default: float | None = None) -> Any:
        return getattr(request, field) if request.HasField(field) else default

    return Question.of(
        _read_prompt(request),
        max_tokens=optional("max_tokens"),
        temperature=request.temperature,
        top_p=optional("top_p", 1),
        top_k=request.top_k,
        seed=optional("seed"),
        stop=request.stop[:],
        ignore_eos=request.ignore_eos,
    )


def write_tokens(tokens: Iterable[Token]) -> pb.GenerateResponse:
    return pb.GenerateResponse(tokens=[token._asdict() for token in tokens])


def read_tokens(response: pb.GenerateResponse) -> list[Token]:
    tokens: list[Any] = response.tokens[:]
    return [Token(each.id, each.text, each.finish_reason or None) for each in tokens]


def _read_prompt(request: pb.GenerateRequest) -> Prompt:
    if request.HasField("text") + bool(request.ids) + bool(request.messages) != 1:
        raise InputError("give the prompt in exactly one of `text`, `ids` and `messages`")
    if len(request.ids) > MAX_IDS:
        raise InputError(
            f"the prompt has {len(request.ids):,} tokens, past any context; shorten it"
        )
    messages = [{"role": each.role, "content": each.content} for each in request.messages]
    return messages or request.ids[:] or request.text
