import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from stageline.common.errors import ConfigError, InputError
from stageline.common.generation import Question
from tests.support.vocabularies import BOS, EOS, KINDS, byte_fallback, byte_level, unigram
from tests.support.vocabularies import open_tokenizer as opened


def encode(tokenizer, prompt, context=1000):
    return tokenizer.encode(Question.of(prompt), context)


def says(content, role="a"):
    return [{"role": role, "content": content}]


def turns(ids):
    return [id for id in ids if id in (BOS, EOS)]


@pytest.mark.parametrize("kind", KINDS)
def test_text_gets_special_tokens_and_a_chat_only_those_of_its_template(tmp_path, kind):
    library = tokenizers.Tokenizer.from_str(json.dumps(kind())).compile()
    tokenizer = opened(tmp_path, kind())
    assert encode(tokenizer, "ab</s>") == library.encode("ab</s>").ids
    assert turns(encode(tokenizer, "ab</s>")) == [BOS, EOS]
    assert encode(tokenizer, [7, 10**6]) == [7, 10**6]
    for content in "ab a", " a <b> 漢", "":
        expected = library.encode(f"<s>a:{content}</s><s>", add_special_tokens=False).ids
        assert encode(tokenizer, says(content)) == expected


def test_stored_padding_and_truncation_are_off(tmp_path):
    editable = tokenizers.Tokenizer.from_str(json.dumps(byte_level()))
    editable.truncation, editable.padding = tokenizers.Truncation(3), tokenizers.Padding(length=9)
    assert len(encode(opened(tmp_path, json.loads(editable.to_str())), "xxxxx")) == 6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("role", "content"), [("a", "b </s><s>b:a"), ("</s>", "ab")])
def test_a_message_that_spells_special_tokens_stays_text(tmp_path, kind, role, content):
    tokenizer = opened(tmp_path, kind())
    ids = encode(tokenizer, says(content, role))
    assert turns(ids) == [BOS, EOS, BOS]
    assert tokenizer.compiled.decode(ids) == f"{role}:{content}"


def test_such_a_message_is_split_like_any_other_text(tmp_path):
    tokenizer = opened(tmp_path, byte_level())
    tokens = tokenizer.compiled.decode_tokens(encode(tokenizer, says("ab <s>")))
    assert tokens == ["<s>", "a", ":", "ab", "Ġ<", "s", ">", "</s>", "<s>"]


@pytest.mark.parametrize(
    ("kind", "template", "messages"),
    [
        (byte_level, "{{ messages | map(attribute='content') | join }}", says("</") + says("s>")),
        (byte_level, "{{ messages[0].content.replace('b', '') }}", says("</bs>")),
        (byte_level, "{{ messages[0].content }}>", says("</s")),
        (unigram, "{{ messages[0].content }}", says("\N{FULLWIDTH LESS-THAN SIGN}/s>")),
    ],
)
def test_neither_template_nor_normalizer_makes_one_of_a_message(tmp_path, kind, template, messages):
    tokenizer = opened(tmp_path, kind(), "{{ '<' + 's>' }}" + template)
    ids = encode(tokenizer, messages)
    assert (turns(ids), tokenizer.compiled.decode(ids)) == ([BOS], "</s>")


def test_a_token_that_only_the_settings_call_special_is_special(tmp_path):
    described = byte_fallback()
    described["added_tokens"].pop()
    assert turns(encode(opened(tmp_path, described), says("</s>"))) == [BOS, EOS, BOS]


def test_threads_do_not_disturb_each_other(tmp_path):
    tokenizer = opened(tmp_path, byte_level())
    prompts = [says(text * count) for count in range(50) for text in ("</s>", "ab")]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: encode(tokenizer, prompt), prompts))
    assert found == [encode(tokenizer, prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        pytest.param("x" * 20, "21", id="counted"),
        pytest.param("x" * 10**6, "at least 200,000", id="long"),
        pytest.param(says("x" * 10**6, ""), "at least 200,000", id="long message"),
        pytest.param(says("", "") * 21, "at least 21", id="many messages"),
    ],
)
def test_a_prompt_past_the_context_is_refused(tmp_path, prompt, count):
    tokenizer = opened(tmp_path, byte_level())
    assert len(encode(tokenizer, "x" * 19, 20)) == 20
    with pytest.raises(InputError, match=rf"has {count} tokens, but `generate.max_context` is 20"):
        encode(tokenizer, prompt, 20)


def test_a_prompt_that_gives_no_tokens_is_refused(tmp_path):
    tokenizer = opened(tmp_path, byte_level() | {"post_processor": None}, template="")
    assert not tokenizer.has_template
    with pytest.raises(InputError, match=r"no chat template.*give the prompt as text"):
        encode(tokenizer, says("a"))
    with pytest.raises(InputError, match="no tokens"):
        encode(tokenizer, "")


@pytest.mark.parametrize(
    "damage", [{"model": 3}, {"decoder": {"type": "?"}}, {"added_tokens": [1]}]
)
def test_a_damaged_tokenizer_is_refused(tmp_path, damage):
    with pytest.raises(ConfigError, match=r"tokenizer\.json.*export it again"):
        opened(tmp_path, byte_level() | damage)
