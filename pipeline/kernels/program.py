"""A program: the launches that compute a graph for one set of input shapes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stageline.proto.arrays import Array, DType, Shape


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory: a constant if it has `data`, else a part of the arena."""

    size: int
    data: Array | None = None


@dataclass(frozen=True)
class Tensor:
    """A view of a buffer, so transposing, slicing and broadcasting launch nothing.

    Strides and the offset count elements.
    """

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def empty(cls, dtype: DType, shape: Iterable[int]) -> Self:
        shape = tuple(shape)
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, _row_major(shape))

    @classmethod
    def constant(cls, array: Array) -> Self:
        buffer = Buffer(array.nbytes, np.asarray(array, order="C"))
        return cls(buffer, array.dtype, array.shape, _row_major(array.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes) or not self.size

    def reshape(self, shape: Iterable[int]) -> Self:
        shape = tuple(shape)
        assert self.is_dense and math.prod(shape) == self.size
        return replace(self, shape=shape, strides=_row_major(shape))

    def permute(self, order: Iterable[int]) -> Self:
        """Reorder the axes. One of size 1 may be left out."""
        order = tuple(order)
        shape, strides = (tuple(of[axis] for axis in order) for of in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def unsqueeze(self, axis: int) -> Self:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return replace(self, shape=shape, strides=(*self.strides[:axis], 0, *self.strides[axis:]))

    def select(self, axis: int, positions: range) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(positions)
        strides[axis] *= positions.step if len(positions) > 1 else 1
        offset = self.offset + (positions.start * self.strides[axis] if positions else 0)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Shape) -> Self:
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        own = (
            0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True)
        )
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.rank), *own))


@dataclass(frozen=True)
class Launch:
    """`groups` work-groups of `threads` threads each, both in one dimension."""

    node: str
    source: str
    groups: int
    threads: int
    arguments: tuple[Tensor | np.generic, ...]


@dataclass(frozen=True)
class Program:
    launches: list[Launch]
    inputs: list[Tensor]
    outputs: list[Tensor]
    # Kernels cannot raise. One that meets a bad index sets `fault` to n, meaning faults[n - 1].
    fault: Tensor | None
    faults: list[str]
    offsets: dict[Buffer, int]  # in the arena
    arena_size: int


def _row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
