"""Matrices of weights that have a few bits each, as they lie on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np

from stageline.common.arrays import Array, DType
from stageline.pipeline.kernels.tensor import FLOAT, Tensor

PANEL = 16  # the lanes of a float16 vector

_BYTE, _WORD = np.dtype("int8"), np.dtype("uint32")


@dataclass(frozen=True)
class Packed:
    """A constant matrix [depth, columns], whose weights are (code - zero) * scale.

    Codes are signed, and a word of 32 bits has those of one column that follow each other, lowest
    bits first. A block of them shares a scale and a zero. The columns lie in panels, so that a
    vector, or some neighbouring threads, read one stretch of memory from its start to its end.
    """

    codes: Tensor  # [panels, words, PANEL]
    scales: Tensor  # [panels, blocks, PANEL]
    zeros: Tensor | None  # likewise
    bits: int
    block: int

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int) -> Self:
        """From ONNX Runtime's layout: constants with a row for each column, and unsigned codes.

        A row may end within a block. Zeros are floats, or packed as the codes are.
        """
        columns, blocks = scales.shape

        def derive(x: Tensor, how: Callable[..., Array], dtype: DType, length: int) -> Tensor:
            shape = -(-columns // PANEL), length, PANEL
            return x.derive(_in_panels(how, bits, length), dtype, shape)

        if zeros:
            zeros = derive(zeros, _zeros, FLOAT if zeros.dtype.kind == "f" else _BYTE, blocks)
        codes = derive(codes, _words, _WORD, blocks * block * bits // 32)
        return cls(codes, derive(scales, _scales, FLOAT, blocks), zeros, bits, block)

    @property
    def depth(self) -> int:
        """In whole blocks."""
        return self.scales.shape[1] * self.block

    @property
    def tensors(self) -> dict[str, Tensor]:
        zeros = {"zeros": self.zeros} if self.zeros else {}
        return {"codes": self.codes, "scales": self.scales, **zeros}


def unpack(packed: Array, bits: int) -> Array:
    """The unsigned codes in each row of bytes."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes: Array = packed[..., None] >> shifts & (1 << bits) - 1
    return codes.reshape(len(packed), -1)


@cache  # `derive` knows a constant by the function that makes it
def _in_panels(how: Callable[..., Array], bits: int, length: int) -> Callable[[Array], Array]:
    return partial(_panels, partial(how, bits=bits, length=length))


def _panels(how: Callable[[Array], Array], array: Array) -> Array:
    rows = how(np.pad(array, [(0, -len(array) % PANEL), (0, 0)]))
    return rows.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)


def _words(codes: Array, bits: int, length: int) -> Array:
    signs = sum(1 << bit for bit in range(bits - 1, 8, bits))
    padded = np.pad(codes, [(0, 0), (0, 4 * length - codes.shape[1])])
    return np.asarray(padded ^ np.uint8(signs), order="C").view("<u4")


def _scales(scales: Array, bits: int, length: int) -> Array:
    return scales


def _zeros(zeros: Array, bits: int, length: int) -> Array:
    unsigned = zeros if zeros.dtype.kind == "f" else unpack(zeros, bits)[:, :length]
    return unsigned.astype(FLOAT) - (1 << bits - 1)
