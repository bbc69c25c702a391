"""What a Plan says of the tensors that a sequence keeps between its requests, as frozen data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stageline.common.arrays import Array

# What a decoder takes beside its cache: token ids, the attention mask, the tokens' positions, or
# a constant 1 (`num_logits_to_keep`, `use_cache_branch`).
Role = Literal["tokens", "mask", "positions", "one"]

IDLE = -1  # the place of a row that only fills a batch up. It has no past, and keeps nothing.


@dataclass(frozen=True)
class StateTensor:
    """One of a Plan's inputs, which one of its outputs feeds from each request to the next."""

    input: str
    output: str
    dtype: str
    start: tuple[int | tuple[str, int], ...]  # sizes; a pair is an input and one of its axes

    def zeros(self, inputs: Mapping[str, Array]) -> Array:
        """Its value for the first request of a sequence."""
        sizes = (s if isinstance(s, int) else inputs[s[0]].shape[s[1]] for s in self.start)
        return np.zeros(tuple(sizes), self.dtype)


@dataclass(frozen=True)
class CacheTensor:
    """The keys or the values of one attention layer: [batch, heads, tokens, head_size]."""

    past: str
    present: str
    dtype: str
    heads: int
    head_size: int
    in_place: bool  # one node reads `past` and writes `present`, and both may be one buffer

    @property
    def token_bytes(self) -> int:
        return self.heads * self.head_size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class DecoderInput:
    """An input of a decoder that follows from the tokens and the lengths of a step's sequences."""

    name: str
    role: Role
    dtype: str
    rank: int


@dataclass(frozen=True)
class Decoder:
    """How a language model is driven.

    Its pasts are padded to one length on the left where the graph appends at their end, and on
    the right where GroupQueryAttention writes at each row's own length.
    """

    inputs: tuple[DecoderInput, ...]
    cache: tuple[CacheTensor, ...]
    logits: str  # [batch, positions, vocabulary], of which only the last position is used
    padding: Literal["left", "right"]
    vocabulary: int
    context: int  # the most tokens that it is made for, or 0 if nothing says
    rounding: float  # how far two right results may differ, as a share of the largest logit
    merged: bool = False  # it was one branch of an If, and may be right only token by token


@dataclass(frozen=True)
class TextFormat:
    """How text becomes a language model's tokens, and how an answer ends."""

    tokenizer: str  # the path of a tokenizer.json
    template: str  # the chat template, if there is one
    special_tokens: Mapping[str, str]  # for the template, such as `bos_token`
    end_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Holding:
    """What one stage keeps for its sequences.

    Its part's inputs and outputs are the tensors that travel. Those of its model are here.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    pairs: tuple[tuple[str, str], ...] = ()  # of `state`: each input, and the output that feeds it
    decoder: Decoder | None = None
    rows: int = 0  # of a decoder's cache
    context: int = 0  # tokens in each
