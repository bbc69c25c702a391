"""Tiny tokenizers of the kinds that language models come with, as their tokenizer.json has them."""

import json

from stageline.pipeline.core.state import TextFormat
from stageline.pipeline.generation.tokenizer import Tokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
LETTERS = list("abs/<>[]:.\n")
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}<s>"


def byte_level():
    """As GPT-2's. Two of its tokens hold only part of a character beside whole ones."""
    hidden = [byte for byte in range(256) if byte < 33 or 126 < byte < 161 or byte == 173]
    spelled = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    pairs = [b"ab", b" a", b" <", b"a\xc3", b"\xa9b", b"\xf0\x9f"]
    merges = [[spelled[left], spelled[right]] for left, right in pairs]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return _described(_bpe(spelled, merges), pre_tokenizer=level, decoder=level)


def byte_fallback():
    """As Llama 2's."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS]
    model = _bpe(tokens, [["▁", "a"], ["a", "b"], ["▁", "▁"]]) | {"byte_fallback": True}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    decoder = {"type": "Sequence", "decoders": steps}
    return _described(model, pre_tokenizer=_metaspace("first"), decoder=decoder)


def unigram():
    """As T5's."""
    scored = [[token, 0.0] for token in SPECIAL]
    scored += [[token, -1.0] for token in ["▁", "▁a", "ab", "é", *LETTERS]]
    model = {"type": "Unigram", "vocab": scored, "unk_id": 0}
    spaces = _metaspace("always")
    return _described(model, normalizer={"type": "NFKC"}, pre_tokenizer=spaces, decoder=spaces)


KINDS = [byte_level, byte_fallback, unigram]


def open_tokenizer(folder, described, template=TEMPLATE, ends=(EOS,)):
    """A Tokenizer whose file is gone already."""
    (path := folder / "tokenizer.json").write_text(json.dumps(described))
    tokenizer = Tokenizer(TextFormat(str(path), template, {"eos_token": "</s>"}, ends))
    path.unlink()
    return tokenizer


def _bpe(tokens, merges):
    tokens = [*SPECIAL, *tokens, *map("".join, merges)]
    return {"type": "BPE", "vocab": {t: id for id, t in enumerate(tokens)}, "merges": merges}


def _metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def _described(model, **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": id, "content": t, "special": True, **flags} for id, t in enumerate(SPECIAL)]
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    with_bos = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    fixed = {"version": "1.0", "added_tokens": added, "model": model, "post_processor": with_bos}
    return fixed | parts
