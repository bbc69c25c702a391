"""A model's chat template, rendered as transformers renders it.

A template is data from whoever made the model. Jinja's sandbox keeps it from Python's objects,
and the checks here stop one that runs or grows without end. They run between its steps, so they
cannot interrupt a single call, such as one that formats a very wide field.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from stageline.common.errors import ConfigError, InputError
from stageline.common.generation import Message

_SECONDS = 2.0  # of the thread's own CPU time, so that a busy machine refuses nothing
_OWN_TEXT = 1 << 20  # characters that a template may add to the messages
_INTEGER_BITS = 1024


class _Budget(NamedTuple):
    """What one rendering may use."""

    deadline: float
    size: int  # of any string or list


_budget: ContextVar[_Budget] = ContextVar("budget")


class ChatTemplate:
    """A compiled template, which any thread may render."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox()
        try:
            tree = _Checks().visit(sandbox.parse(source)).set_environment(sandbox)
            self._template = sandbox.from_string(tree, dict(special_tokens))
        except (TemplateError, SyntaxError, RecursionError, ValueError) as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ConfigError(
                f"the model's chat template is not valid{line} ({error}); put a right one in "
                "chat_template.jinja, beside the tokenizer"
            ) from error

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the model's answer begins. Raises InputError."""
        size = sum(len(role) + len(content) + 64 for role, content in messages)
        outer = _budget.set(_Budget(time.thread_time() + _SECONDS, 8 * size + _OWN_TEXT))
        try:
            return self._template.render(
                messages=[message._asdict() for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except InputError:
            raise
        except Exception as error:  # a template's expressions can raise what Python's can
            raise InputError(
                f"the model's chat template failed on these messages ({error!s:.200}); change "
                "them or the template, or give the prompt as text"
            ) from error
        finally:
            _budget.reset(outer)


class _Generation(Extension):
    """The `generation` tag, which marks the assistant's words for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Checks(NodeTransformer):
    """A pass that puts a check on what the sandbox has no hook for: loops, and `~`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        parts = nodes.List([self.visit(part) for part in node.nodes], lineno=node.lineno)
        return nodes.Filter(parts, "_concat", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The environment that chat templates are written for, with each step held to the budget."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        extensions = [_Generation, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_refuse, strftime_now=_now)
        self.filters.update(tojson=_to_json, _timed=_timed, _concat=_concat)
        # There is no budget at compile time, so Jinja's attempts to run a filter then all fail.
        self.filters = {name: _bounded(each) for name, each in self.filters.items()}

    def concat(self, parts: Iterable[str]) -> str:
        return _concat(parts)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _bounded(super().call)(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _INTEGER_BITS:
                raise TemplateError("it makes too large a number")
        elif operator == "*":
            _spend(_size(left) * _size(right))
        result = super().call_binop(context, operator, left, right)
        _spend(_length(result))
        return result


def _spend(size: int = 0) -> None:
    budget = _budget.get()
    if size > budget.size:
        raise TemplateError(f"it makes more than {budget.size:,} characters")
    if time.thread_time() > budget.deadline:
        raise TemplateError(f"it takes more than {_SECONDS:g} s")


def _length(value: object) -> int:
    return len(value) if isinstance(value, str | list | tuple) else 0


def _size(value: object) -> int:
    """An integer counts too, since it may be a width or a number of repetitions."""
    return value if isinstance(value, int) else _length(value)


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        _spend(max(map(_size, (*args[1:], *kwargs.values())), default=0))
        result = function(*args, **kwargs)
        _spend(_length(result))
        return result

    return bounded


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _concat(parts: Iterable[object]) -> str:
    texts, size = [], 0
    for text in map(str, parts):
        _spend(size := size + len(text))
        texts.append(text)
    return "".join(texts)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason!s:.500}")


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
