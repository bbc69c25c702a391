import pytest

from stageline.common.errors import ConfigError, InputError
from stageline.common.generation import Message
from stageline.pipeline.generation import template
from stageline.pipeline.generation.template import ChatTemplate

MESSAGES = [Message("user", "<é> {{ 1 }}"), Message("assistant", "b")]
DOUBLING = "{%% set n = namespace(x=%s) %%}{%% for _ in range(99) %%}%s{%% endfor %%}"


def render(source):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if add_generation_prompt %}\n{{ bos_token ~ 1 }}\n  {% endif %}\n", "<s>1\n"),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "<é> {{ 1 }}"),
        ("{% for m in messages %}{{ loop.revindex }}{{ loop.last }}{% endfor %}", "2False1True"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é> {{ 1 }}"}'),
        ("{% generation %}{{ messages[1].role }}{% endgeneration %}", "assistant"),
        ("{{ strftime_now('%Y') | int > 2000 }}{{ tools is none }}{{ eos_token }}", "TrueTrue"),
        ("{% macro f(x) %}{{ x * 2 }}{% endmacro %}{{ f(x='a') }}{{ 2 ** 3 % 5 }}", "aa3"),
    ],
)
def test_templates_have_what_transformers_gives_them(source, expected):
    assert render(source) == expected


def test_a_template_may_refuse_a_conversation():
    with pytest.raises(InputError, match="refuses these messages: roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


def test_a_template_that_does_not_parse_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"not valid at line 2.*chat_template\.jinja"):
        ChatTemplate("\n{% if %}", {})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 9 ** 99999 }}", "too large a number"),
        ("{{ 'x' * 10 ** 8 }}", "characters"),
        ("{{ 'x' | center(100000000) }}", "characters"),
        ("{{ 'x'.ljust(100000000) }}", "characters"),
        ("{% for _ in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "characters"),
        (DOUBLING % ("'x'", "{% set n.x = n.x ~ n.x %}"), "characters"),
        (DOUBLING % ("[1]", "{% set n.x = n.x + n.x %}"), "characters"),
        (DOUBLING % ("'x'", "{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}"), "characters"),
    ],
)
def test_a_template_stays_in_its_sandbox(source, reason):
    with pytest.raises(InputError, match=f"chat template failed.*{reason}"):
        render(source)


def test_a_template_that_runs_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(template, "_SECONDS", 0.02)
    with pytest.raises(InputError, match="takes more than"):
        render("{% set r = range(99999) %}" + "{% for _ in r %}" * 3 + "{% endfor %}" * 3)
