"""From an answer's token ids to its text, as they come."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice

from stageline.pipeline.generation.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4  # at most, in UTF-8
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a visible byte as its Latin-1 character, and the rest from 256 up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Detokenizer:
    """The text of one answer, up to its first stop string.

    Each token becomes bytes, which are decoded as one stream. The library's own stream cannot be
    flushed at the end, and decodes again all that it holds back with each token.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        ignore_eos: bool = False,
    ) -> None:
        self._compiled = tokenizer.compiled
        self._text_ids = tokenizer.text_ids
        self._end_tokens = frozenset() if ignore_eos else tokenizer.end_tokens
        self._stops = sorted(stop)
        self._held = ""  # text that may be the beginning of a stop string
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = False
        self._previous: int | None = None  # the last token that was whole characters

        # The prompt decides whether the answer begins with a space, or within a character.
        tail = islice((id for id in reversed(prompt_ids) if id in self._text_ids), _CHARACTER_BYTES)
        for id in reversed(list(tail)):
            self._utf8.decode(self._bytes(id))

    def add(self, id: int, last: bool) -> tuple[str, bool]:
        """The text that goes with this token, and whether a stop string has ended the answer."""
        silent = id not in self._text_ids or (last and id in self._end_tokens)
        text = self._held + self._utf8.decode(b"" if silent else self._bytes(id), last)
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            return text[: min(starts)], True
        safe = len(text) if last or not self._stops else self._safe_length(text)
        self._held = text[safe:]
        return text[:safe], False

    def _bytes(self, id: int) -> bytes:
        begun, self._begun = self._begun, True
        text = self._compiled.decode([id])
        if _REPLACEMENT in text and (raw := _raw_bytes(self._compiled.id_to_token(id) or "")):
            return raw
        if begun:  # decoders add or drop spaces by what comes before a token
            before = id if self._previous is None else self._previous
            text = self._compiled.decode([before, id])[len(self._compiled.decode([before])) :]
        self._previous = id
        return text.encode()

    def _safe_length(self, text: str) -> int:
        """Where the longest tail starts that a stop string begins with."""
        for start in range(len(text)):
            tail = text[start:]
            nearest = bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                return start
        return len(text)


def _raw_bytes(token: str) -> bytes:
    """The bytes that a token spells, or none if it is text as it stands."""
    if found := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(found[1])
    return bytes(map(_BYTE_OF.__getitem__, token)) if set(token) <= _BYTE_OF.keys() else b""
