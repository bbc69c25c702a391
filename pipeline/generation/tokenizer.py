"""From a prompt to token ids, by the model's tokenizer.json and chat template.

Its libraries are imported on first use, since most pipelines have no language model.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stageline.common.errors import ConfigError, InputError
from stageline.common.generation import Message, Question
from stageline.pipeline.core.state import TextFormat
from stageline.pipeline.generation.files import read_text

if TYPE_CHECKING:
    import tokenizers

_SURROGATES = range(0xD800, 0xE000)  # no Question holds one
_RARE = "\N{EGYPTIAN HIEROGLYPH A001}"  # it draws the unknown token, where there is one


class Tokenizer:
    """A model's tokenizer and chat template. It never changes, so any thread may use it.

    In a conversation, only the template may write special tokens. The library reads either all of
    a text's special tokens as plain text or none, so each has a stand-in: an added token that is
    not special, and whose spelling is secret.
    """

    def __init__(self, text: TextFormat) -> None:
        from stageline.pipeline.generation.template import ChatTemplate

        source = read_text(Path(text.tokenizer))
        try:
            self.compiled, self._stand_ins = _compile(source, text.special_tokens.values())
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"{text.tokenizer} is no usable tokenizer.json ({error}); download or export it "
                "again, or name another in `generate.tokenizer`"
            ) from error
        ids = self.compiled.get_vocab()
        self._special = {token: ids[token] for token in self._stand_ins}
        self._stands_for = {
            ids.pop(secret): ids[token] for token, secret in self._stand_ins.items()
        }
        self._longest = max(map(len, ids), default=1)
        self._special_ids = frozenset(self._special.values())
        self.text_ids = frozenset(ids.values()) - self._special_ids
        self.end_tokens = frozenset(text.end_tokens)

        self.has_template = bool(text.template)
        self._template = ChatTemplate(text.template, text.special_tokens)
        self._any_special = _any_of(self._special)
        # A letter or a space opens too much ordinary text, such as the names of the roles.
        openings = {t if t[0].isalnum() or t[0].isspace() else t[0] for t in self._special}
        self._any_opening = _any_of(openings)
        self._masks = dict(zip({t[0] for t in openings}, map(chr, _SURROGATES), strict=False))

    def encode(self, question: Question, context: int) -> list[int]:
        """The prompt's ids. Raises InputError, also for text of more than `context` tokens."""
        if question.text is not None:
            self._check_length(len(question.text), context)
            ids = self._encode(question.text, add_special_tokens=True)
        elif question.messages:
            ids = self._encode_chat(question.messages, context)
        else:
            return list(question.ids)
        if len(ids) > context:
            raise _too_long(f"{len(ids):,}", context)
        if not ids:
            raise InputError("the prompt has no tokens; give some text")
        return ids

    def _check_length(self, characters: int, context: int) -> None:
        if (fewest := -(-characters // self._longest)) > context:
            raise _too_long(f"at least {fewest:,}", context)

    def _encode(
        self, text: str, add_special_tokens: bool = False, as_plain_text: bool = False
    ) -> list[int]:
        try:
            return self.compiled.encode(
                text, add_special_tokens=add_special_tokens, encode_special_tokens=as_plain_text
            ).ids
        except Exception as error:  # the library has no class of its own for its errors
            raise InputError(f"the tokenizer cannot encode the prompt: {error}") from error

    def _encode_chat(self, messages: Sequence[Message], context: int) -> list[int]:
        if not self.has_template:
            raise InputError(
                "the model has no chat template, so it takes no messages; give the prompt as text, "
                "or put a chat_template.jinja beside its tokenizer"
            )
        if len(messages) > context:
            raise _too_long(f"at least {len(messages):,}", context)
        texts = [text for message in messages for text in message]
        self._check_length(sum(map(len, texts)), context)
        chat = self._render(messages, context)
        masked = [Message(*map(self._mask, message)) for message in messages]
        masked_chat = chat if masked == list(messages) else self._render(masked, context)
        if not any(map(self._any_special.search, texts)):
            # The template or the normalizer may still have put a special token together from the
            # messages' text. The masked chat shows which ones the template writes by itself.
            ids = self._encode(chat)
            own = Counter(self._special[each] for each in self._any_special.findall(masked_chat))
            if Counter(id for id in ids if id in self._special_ids) <= own:
                return ids
        return self._encode_masked(masked_chat)

    def _render(self, messages: Sequence[Message], context: int) -> str:
        chat = self._template.render(messages)
        self._check_length(len(chat), context)
        return chat

    def _mask(self, text: str) -> str:
        """The text, with a mask for each character that could open a special token."""
        return self._any_opening.sub(lambda found: self._masks[found[0][0]] + found[0][1:], text)

    def _encode_masked(self, chat: str) -> list[int]:
        chat = self._any_special.sub(lambda found: self._stand_ins[found[0]], chat)
        for character, mask in self._masks.items():
            chat = chat.replace(mask, character)
        unknown = self._special_ids.intersection(self._encode(_RARE))
        ids: list[int] = []
        for id in self._encode(chat, as_plain_text=True):
            if id in self._special_ids and id not in unknown:
                # A Unigram model finds special tokens in its own vocabulary; we spell them out.
                for letter in map(self.compiled.token_to_id, self.compiled.id_to_token(id) or ""):
                    ids += [letter] if letter in self.text_ids else unknown
            else:
                ids.append(self._stands_for.get(id, id))
        return ids


def _compile(
    source: str, named: Iterable[str]
) -> tuple["tokenizers.CompiledTokenizer", dict[str, str]]:
    """The tokenizer, and the stand-in for each of its special tokens."""
    import tokenizers

    editable = tokenizers.Tokenizer.from_str(source)
    editable.padding = editable.truncation = None
    described = json.loads(source)
    added = {token["content"]: token for token in described.get("added_tokens") or ()}
    special = {content: token for content, token in added.items() if token.get("special")}

    # As in transformers, a token that the settings name is special even if this file omits that.
    vocabulary = described["model"]["vocab"]
    known = vocabulary if isinstance(vocabulary, dict) else {token for token, _ in vocabulary}
    for content in named:
        if content not in special and (content in added or content in known):
            special[content] = added.get(content, {})
            editable.add_special_tokens([_added_token(content, special[content])])

    secret = secrets.randbits(96)
    stand_ins = {
        content: f"\ue000{secret}.{i}\ue000" for i, content in enumerate(special) if content
    }
    editable.add_tokens([_added_token(stand_ins[each], special[each]) for each in stand_ins])
    return editable.compile(), stand_ins


def _added_token(content: str, like: dict[str, bool]) -> "tokenizers.AddedToken":
    import tokenizers

    lstrip, rstrip = like.get("lstrip", False), like.get("rstrip", False)
    return tokenizers.AddedToken(content, lstrip=lstrip, rstrip=rstrip, normalized=False)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _too_long(tokens: str, context: int) -> InputError:
    return InputError(
        f"the prompt has {tokens} tokens, but `generate.max_context` is {context:,}; shorten it, "
        "or raise that"
    )
