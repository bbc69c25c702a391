"""OpenAI's API: chat and completions of pipelines that generate, and embeddings of text."""

import base64
import secrets
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from http import HTTPStatus
from itertools import chain
from typing import Any

import numpy as np

from stageline.common.arrays import STRING, Array
from stageline.common.errors import InputError, NotFound, PipelineFull, StageError, StagelineError
from stageline.common.generation import Question, Token
from stageline.common.result import Result
from stageline.common.waiting import Wait
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.runtime.answers import generate
from stageline.pipeline.runtime.calls import infer_each
from stageline.pipeline.runtime.engine import Engine
from stageline.proto import json
from stageline.proto.json import field
from stageline.server.http import questions
from stageline.server.http.questions import Request, Unsupported
from stageline.server.http.routes import Call, Reply, Route, message_of, status_of
from stageline.server.models import Document

MAX_TEXTS = 2048  # in one request for embeddings, as at OpenAI

_STARTED = int(time.time())
_EMBEDDING = {
    "model": {"type": "string"},
    "input": {"type": ["string", "array"], "items": {"type": "string"}, "maxItems": MAX_TEXTS},
    "encoding_format": {"enum": ["float", "base64"]},
    "dimensions": {"type": "integer"},
}


def failure(error: Exception) -> Reply:
    status = HTTPStatus.TOO_MANY_REQUESTS if isinstance(error, PipelineFull) else status_of(error)
    reply = Reply.of(_error(error), status)
    if type(error) is StageError:  # the client would try again, as the pipeline already has
        return replace(reply, headers={"x-should-retry": "false"})
    return reply


def _error(error: Exception) -> Document:
    status = status_of(error)
    codes = {HTTPStatus.UNAUTHORIZED: "invalid_api_key"}
    return {
        "error": {
            "message": message_of(error),
            "type": "server_error" if status >= 500 else "invalid_request_error",
            "param": error.parameter if isinstance(error, Unsupported) else None,
            "code": "model_not_found" if isinstance(error, NotFound) else codes.get(status),
        }
    }


class Completion:
    """One answer to a prompt, whole or as events."""

    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, engine: Engine, question: Question, wait: Wait) -> None:
        self._id = f"{self.prefix}-{secrets.token_hex(12)}"
        self._created, self._model = int(time.time()), engine.plan.name
        self._asked = self._answered = 0  # tokens
        self._tokens = generate(engine, question, wait, on_prompt=self._count_prompt)

    def whole(self) -> Reply:
        with closing(self._tokens):
            tokens = list(self._tokens)
        self._answered = len(tokens)
        choice = self._message("".join(token.text for token in tokens))
        document = self._document(self.whole_kind, choice, tokens[-1].finish_reason)
        return Reply.of(document | {"usage": self._usage()})

    def streamed(self, with_usage: bool) -> Reply:
        """It waits for the first token, so that a refusal still gets its status."""
        events = self._events(next(self._tokens), with_usage)
        next(events)
        return Reply(events=events, content_type="text/event-stream")

    def _message(self, text: str) -> Document:
        return {"text": text}

    def _delta(self, text: str, is_first: bool) -> Document:
        return {"text": text}

    def _events(self, first: Token, with_usage: bool) -> Generator[bytes, None, None]:
        """To a client, a stream that just ends early looks whole. So a failure is an event."""
        with closing(self._tokens):
            yield b""  # only a generator that has started can clean up
            try:
                for chunk in self._chunks(chain([first], self._tokens), with_usage):
                    yield b"data: %b\n\n" % json.write(chunk)
                yield b"data: [DONE]\n\n"
            except (StagelineError, TimeoutError) as error:
                yield b"data: %b\n\n" % json.write(_error(error))

    def _chunks(self, tokens: Iterator[Token], with_usage: bool) -> Iterator[Document]:
        for self._answered, token in enumerate(tokens, 1):
            is_first = self._answered == 1
            if token.text or token.finish_reason or is_first:
                delta = self._delta(token.text, is_first)
                yield self._document(self.chunk_kind, delta, token.finish_reason)
        if with_usage:
            yield self._document(self.chunk_kind, {}, None) | {
                "choices": [],
                "usage": self._usage(),
            }

    def _document(self, kind: str, choice: Document, reason: str | None) -> Document:
        choices = [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]
        head = {"id": self._id, "object": kind, "created": self._created, "model": self._model}
        return head | {"choices": choices}

    def _usage(self) -> Document:
        counts = {"prompt_tokens": self._asked, "completion_tokens": self._answered}
        return counts | {"total_tokens": sum(counts.values())}

    def _count_prompt(self, tokens: int) -> None:
        self._asked = tokens


class ChatCompletion(Completion):
    """One answer in a conversation."""

    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _message(self, text: str) -> Document:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str, is_first: bool) -> Document:
        return {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}


def _open(call: Call) -> tuple[Engine, Request]:
    request = json.read_object(call.body)
    return call.repository.find(field(request, "model", str, None)).engine, request


def _complete(call: Call, read: Callable[[Request], Question], kind: type[Completion]) -> Reply:
    engine, request = _open(call)
    with engine.refusals:
        question, stream = read(request), field(request, "stream", bool, False)
        with_usage = field(field(request, "stream_options", dict, {}), "include_usage", bool, False)
    completion = kind(engine, question, call.wait)
    return completion.streamed(with_usage) if stream else completion.whole()


def _embeds(plan: Plan) -> bool:
    if plan.state or plan.decoder or len(plan.given) != 1 or len(plan.returned) != 1:
        return False
    return plan.given[0].dtype == STRING and plan.returned[0].dtype.kind == "f"


def _embed(call: Call) -> Reply:
    engine, request = _open(call)
    while True:
        config, reply = engine.config, _embed_once(engine, request, call.wait)
        if engine.config is config:  # or some vectors may be another model's
            return reply


def _embed_once(engine: Engine, request: Request, wait: Wait) -> Reply:
    """Each text is a request of its own, so that no other can have a bearing on its vector."""
    with engine.refusals:
        if not _embeds(plan := engine.plan):
            raise InputError(f"{plan.name!r} must take one text, and give one vector of floats")
        questions.refuse_others(request, _EMBEDDING)
        texts, size = _texts(request.get("input")), field(request, "dimensions", int, None)
        if (encoding := field(request, "encoding_format", str, "float")) not in ("float", "base64"):
            raise Unsupported("encoding_format", "give `float` or `base64`")
    (spec,) = plan.given
    shape = (1,) * (1 if spec.shape is None else len(spec.shape))
    each_inputs = ({spec.name: np.array([text], STRING).reshape(shape)} for text in texts)
    vectors = [*map(_vector, infer_each(engine, each_inputs, wait))]
    if size not in (None, len(vectors[0])):
        raise Unsupported("dimensions", f"this model's vectors have {len(vectors[0])}")
    data = [
        {"object": "embedding", "index": i, "embedding": _base64(v) if encoding == "base64" else v}
        for i, v in enumerate(vectors)
    ]
    usage = {"prompt_tokens": 0, "total_tokens": 0}  # only the pipeline's own stages see tokens
    return Reply.of({"object": "list", "model": plan.name, "data": data, "usage": usage})


def _texts(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list) and all(isinstance(each, str) for each in texts)):
        raise InputError("`input` must be a string or a list of strings, and not token ids")
    if not 0 < len(texts) <= MAX_TEXTS:
        raise InputError(f"`input` must have 1 to {MAX_TEXTS:,} texts, not {len(texts):,}")
    return texts


def _vector(result: Result) -> Array:
    if len(result) != 1 or result[0].shape[-1:] != (result[0].size,):
        raise InputError(f"the pipeline must give one vector for a text, and gave {result}")
    return result[0].reshape(-1)


def _base64(vector: Array) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _model(name: str) -> Document:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "stageline"}


def _list_models(call: Call) -> Reply:
    plans = (each.engine.plan for each in call.repository.served if not each.engine.refusal)
    found = [_model(plan.name) for plan in plans if plan.decoder or _embeds(plan)]
    return Reply.of({"object": "list", "data": found})


def _schema(required: str, properties: Document) -> Document:
    return {"type": "object", "required": [required], "properties": properties}


_MESSAGE = {"role": {"type": "string"}, "content": {"type": ["string", "array"]}}
_MESSAGES = {"type": "array", "items": _schema("role", _MESSAGE)}

ROUTES = [
    Route(
        "POST",
        "/v1/chat/completions",
        lambda call: _complete(call, questions.read_chat, ChatCompletion),
        "Answer in a conversation.",
        _schema("messages", {"messages": _MESSAGES} | questions.SETTINGS),
    ),
    Route(
        "POST",
        "/v1/completions",
        lambda call: _complete(call, questions.read_completion, Completion),
        "Go on from a prompt.",
        _schema("prompt", {"prompt": {"type": ["string", "array"]}} | questions.SETTINGS),
    ),
    Route(
        "POST", "/v1/embeddings", _embed, "A vector for each text.", _schema("input", _EMBEDDING)
    ),
    Route("GET", "/v1/models", _list_models, "The pipelines that generate or embed."),
    Route(
        "GET",
        "/v1/models/{name}",
        lambda call: Reply.of(_model(call.repository.entry(call.name).name)),
        "One pipeline.",
    ),
]
