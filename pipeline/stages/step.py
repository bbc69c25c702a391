"""The step: one small tensor that tells every stage which sequences a request is for.

A sequence has a place, which is its number in every stage. Each version of its state has a stamp
that is never used again. A stage runs a step only on the very version that the step names, so
whatever was lost, repeated or overtaken on the way, a result is right or there is none.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import StagelineError

STEP = "@step"  # the first input of every stage
FED = "@fed"  # a decoder's second input: the tokens of a step that was sent before they were known
TOKENS, LOGITS = "@tokens", "@logits"  # the outputs of a decoder's last stage

NOTHING: Array = np.empty(0, np.uint8)  # it stands for a tensor that need not travel
NO_TOKEN = -1  # in a step: see FED. In a result: the logits are not numbers.

_HEAD, _ROW = struct.Struct("<4q"), struct.Struct("<4q2d2q")


class StateLost(StagelineError):
    """A step on a version that the stage does not have. The front process replays it."""

    def __init__(self, message: str = "it has lost the sequence's state") -> None:
        super().__init__(message)


class Action(IntEnum):
    """What a step asks for."""

    RUN = 0
    SHOW = 1  # run, and also return the new state, or a decoder's logits
    FREE = 2  # drop the place's state, unless that is newer than `base`


class Sampling(NamedTuple):
    """How a sequence's next token is chosen."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0


class Row(NamedTuple):
    """One sequence's part in a step."""

    place: int
    base: int = 0  # the stamp of the version to go on from, or 0 to begin
    stamp: int = 0  # for the new version, or 0 to keep none
    past: int = 0  # the tokens in the base
    sampling: Sampling = Sampling()


class Step(NamedTuple):
    """One pass through the stages. The fields after `rows` are for decoders."""

    action: Action
    rows: Sequence[Row]
    tokens: Sequence[Sequence[int]] = ()  # equally many for each row
    width: int = 0  # of the mask: the padded past and the new tokens
    first: int = 0  # the row of the cache from which this group's sequences lie side by side

    def fed(self, tokens: Array) -> Self:
        """With these tokens, if it has set out without any. Raises StateLost."""
        if self.tokens[0][0] != NO_TOKEN:
            return self
        if len(tokens) != len(self.rows):
            raise StateLost
        return self._replace(tokens=[[max(each, 0)] for each in tokens.tolist()])

    def encode(self) -> Array:
        head = _HEAD.pack(self.action, len(self.rows), self.width, self.first)
        rows = (_ROW.pack(*row[:-1], *row.sampling) for row in self.rows)
        tokens = np.array(self.tokens, "<i8").tobytes()
        return np.frombuffer(b"".join([head, *rows, tokens]), np.uint8)

    @classmethod
    def decode(cls, tensor: Array) -> Self:
        data = tensor.tobytes()
        action, count, width, first = _HEAD.unpack_from(data)
        end = _HEAD.size + count * _ROW.size
        rows = [
            Row(place, base, stamp, past, Sampling(*rest))
            for place, base, stamp, past, *rest in _ROW.iter_unpack(data[_HEAD.size : end])
        ]
        tokens = np.frombuffer(data[end:], "<i8").reshape(count, -1).tolist()
        return cls(Action(action), rows, tokens, width, first)
