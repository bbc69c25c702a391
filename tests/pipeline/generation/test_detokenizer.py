import json
import random

import pytest
import tokenizers

from stageline.pipeline.generation.detokenizer import Detokenizer
from tests.support.vocabularies import BOS, EOS, KINDS, byte_fallback, byte_level, open_tokenizer

PIECES = ["a", "b", "ab", " ", " a", "  ", "\n", "é", "aéb", "😀", "漢", "\ufffd", "<s>", "."]


def library(described):
    return tokenizers.Tokenizer.from_str(json.dumps(described)).compile()


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def answer(tokenizer, prompt, ids, stop=(), **options):
    """The text of each token, and whether a stop string ended them."""
    detokenizer, texts = Detokenizer(tokenizer, prompt, stop, **options), []
    for count, id in enumerate(ids, 1):
        text, stopped = detokenizer.add(id, count == len(ids))
        texts.append(text)
        if stopped:
            break
    return texts, stopped


@pytest.mark.parametrize("kind", KINDS)
def test_the_texts_join_to_what_the_library_decodes_up_to_a_stop_string(tmp_path, kind):
    tokenizer, whole = open_tokenizer(tmp_path, kind()), library(kind())
    chance, size, ended = random.Random(0), whole.get_vocab_size(), 0

    def some_text(least, most):
        return "".join(chance.choices(PIECES, k=chance.randint(least, most)))

    for _ in range(500):
        prompt = [BOS, *ids_of(whole, some_text(0, 3))]
        ids = [*ids_of(whole, some_text(1, 10)), *chance.choices([EOS, BOS], k=2)]
        for _ in range(chance.randint(0, 4)):
            lacked = size + chance.randrange(5)
            stray = lacked if kind is byte_fallback else chance.choice([lacked, *range(size)])
            ids.insert(chance.randrange(len(ids)), stray)
        expected = whole.decode(prompt + ids)[len(whole.decode(prompt)) :]
        assert "".join(answer(tokenizer, prompt, ids)[0]) == expected

        stop = [some_text(1, 2) for _ in range(chance.randint(1, 3))]
        texts, stopped = answer(tokenizer, prompt, ids, stop)
        assert stopped == any(each in expected for each in stop)
        if stopped:
            ended += 1
            seen = "".join(answer(tokenizer, prompt, ids)[0][: len(texts)])
            expected = seen[: min(seen.find(each) for each in stop if each in seen)]
        assert "".join(texts) == expected
    assert 50 < ended < 450


@pytest.fixture
def tokenizer(tmp_path):
    return open_tokenizer(tmp_path, byte_level())


def spelled(data):
    """One token for each byte."""
    return [3 + byte for byte in data]


@pytest.mark.parametrize(
    ("text", "stop", "texts", "stopped"),
    [
        ("xaab", ["ab"], ["x", "", "a", ""], True),
        ("abxa", ["abc"], ["", "", "abx", "a"], False),
        ("xabc", ["bc", "abc"], ["x", "", "", ""], True),
        ("éx", ["éy"], ["", "", "éx"], False),
    ],
)
def test_only_what_may_begin_a_stop_string_is_held_back(tokenizer, text, stop, texts, stopped):
    assert answer(tokenizer, [BOS], spelled(text.encode()), stop) == (texts, stopped)


def test_a_stop_string_in_the_prompt_does_not_count(tokenizer):
    assert answer(tokenizer, spelled(b"xya"), spelled(b"b"), ["xy", "ab"]) == (["b"], False)


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_invalid_bytes_are_replaced_at_once_and_spoil_no_other_character(tmp_path, kind):
    tokenizer = open_tokenizer(tmp_path, kind())
    texts, _ = answer(tokenizer, spelled(b"x\xc3"), [*spelled(b"\xa9\xff\n\xe6\xbc"), EOS])
    assert texts == ["é", "\ufffd", "\n", "", "", "\ufffd"]


def test_an_ordinary_token_has_no_text_only_where_it_ends_the_answer(tmp_path):
    tokenizer = open_tokenizer(tmp_path, byte_level(), ends=tuple(spelled(b".")))
    assert answer(tokenizer, [BOS], spelled(b"a."))[0] == ["a", ""]
    assert answer(tokenizer, [BOS], spelled(b".a."), ignore_eos=True)[0] == [".", "a", "."]
