"""Tensors are views of buffers, so transposing, slicing and broadcasting launch nothing."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self
from weakref import WeakValueDictionary

import numpy as np

from stageline.common.arrays import Array, DType, Shape

BOOL, HALF, FLOAT = np.dtype("bool"), np.dtype("float16"), np.dtype("float32")
INT, LONG = np.dtype("int32"), np.dtype("int64")


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory: a constant if it has `data`, else a part of the arena, unless it `lasts`.

    `data` is a function so that a rearranged weight takes host memory only while it is uploaded.
    """

    dtype: DType
    count: int
    data: Callable[[], Array] | None = None
    lasts: bool = False  # from one run to the next, as a decoder's cache does

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def is_in_arena(self) -> bool:
        return self.data is None and not self.lasts

    @cached_property
    def derived(self) -> "WeakValueDictionary[Hashable, Buffer]":
        return WeakValueDictionary()


@dataclass(frozen=True)
class Tensor:
    """A strided view of a buffer. The strides and the offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, buffer: Buffer, shape: Iterable[int]) -> Self:
        shape = tuple(shape)
        return cls(buffer, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @classmethod
    def empty(cls, dtype: DType, shape: Iterable[int], order: Sequence[int] = ()) -> Self:
        """`order` lists the axes as they lie in memory, outermost first."""
        shape = tuple(shape)
        order = order or range(len(shape))
        stored = cls.whole(Buffer(dtype, math.prod(shape)), (shape[axis] for axis in order))
        return stored.permute(map(order.index, range(len(shape))))

    @classmethod
    def constant(cls, array: Array) -> Self:
        return cls.whole(Buffer(array.dtype, array.size, lambda: array), array.shape)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first."""
        return sorted(range(self.rank), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def is_dense(self) -> bool:
        """Whether it lies in row-major order with no gaps."""
        return not self.size or self.merged().strides == (1,)

    def values(self) -> Array:
        assert self.buffer.data, "only a constant has values on the host"
        data = np.asarray(self.buffer.data(), self.dtype, order="C").reshape(-1)[self.offset :]
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(data, self.shape, strides, writeable=False)

    def derive(self, how: Callable[[Array], Array], dtype: DType, shape: Shape) -> "Tensor":
        """The constant `how(self.values())`. Every program that asks for it gets the same one."""
        key = how, dtype, self.shape, self.strides, self.offset
        fresh = Buffer(dtype, math.prod(shape), lambda: how(self.values()))
        return Tensor.whole(self.buffer.derived.setdefault(key, fresh), shape)

    def merged(self) -> "Tensor":
        """The same elements in the same order, along the fewest axes: one at least."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if shape and strides[-1] == stride * size:
                shape[-1] *= size
                strides[-1] = stride
            else:
                shape.append(size)
                strides.append(stride)
        return Tensor(self.buffer, tuple(shape or [1]), tuple(strides or [1]), self.offset)

    def try_reshape(self, shape: Iterable[int]) -> "Tensor | None":
        """None if that would take a copy."""
        shape = tuple(shape)
        assert math.prod(shape) == self.size
        if not self.size:
            return Tensor.whole(self.buffer, shape)
        merged = self.merged()
        axes = list(zip(merged.shape, merged.strides, strict=True))
        left, stride, strides = 1, 1, []
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = axes.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return Tensor(self.buffer, shape, tuple(reversed(strides)), self.offset)

    def reshape(self, shape: Iterable[int]) -> "Tensor":
        reshaped = self.try_reshape(shape)
        assert reshaped is not None
        return reshaped

    def permute(self, order: Iterable[int]) -> Self:
        """Reorder the axes. One of size 1 may be left out."""
        order = tuple(order)
        shape, strides = (tuple(of[axis] for axis in order) for of in (self.shape, self.strides))
        return type(self)(self.buffer, shape, strides, self.offset)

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
        if shape == self.shape:
            return self
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        own = (
            0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True)
        )
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.rank), *own))
