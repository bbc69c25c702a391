"""Collects the steps of a program, as operators ask for them."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from stageline.common.arrays import Array, DType
from stageline.pipeline.kernels.packed import Packed
from stageline.pipeline.kernels.steps import (
    Argument,
    Formula,
    Map,
    Operand,
    PackedProduct,
    Producer,
    Product,
    Reduce,
    Routine,
    Step,
    Window,
    reads,
    repeat,
    writes,
)
from stageline.pipeline.kernels.tensor import FLOAT, HALF, INT, Buffer, Tensor

MAX_ELEMENTS = 2**31 - 2**16  # kernels index with int, and round their counts up

COPY = Formula(("x",), "x")


class Builder:
    """The steps of a program so far, and the methods that add one."""

    def __init__(self, half: bool = False, serial: bool = False) -> None:
        """See `Target` for `half` and `serial`."""
        self.serial = serial
        self.cache_rows: Tensor | None = None  # [batch, 1]: where each sequence lies in the cache
        self.node = ""  # the name of the one being lowered
        self.steps: list[Step] = []
        self.fault = Tensor.empty(INT, ())
        self.faults: list[str] = []
        self._half = half
        self._written: dict[Buffer, int] = {}  # the last step that wrote each
        self._copies: dict[tuple[Tensor, DType, tuple[int, ...]], Tensor] = {}

    def map(self, formula: str, into: Tensor | DType, /, **operands: Operand | float) -> Tensor:
        """Compute `formula` for each element, with broadcasting.

        `into` is a view to write, or the type of a new tensor, which lies in memory like the
        operand that was made last: that is the one to fuse with.
        """
        tensors = [each for each in operands.values() if isinstance(each, Tensor)]
        fresh = not isinstance(into, Tensor)
        shape = np.broadcast_shapes(*{x.shape for x in tensors}) if fresh else into.shape
        full = [x.broadcast(shape) for x in tensors if x.size == math.prod(shape)]
        lead = max(full, key=lambda x: self._written.get(x.buffer, -1), default=None)
        order = lead.order if lead else range(len(shape))
        out = into if isinstance(into, Tensor) else Tensor.empty(into, shape, order)

        def walk(x: Operand | float) -> Operand:
            if not isinstance(x, Tensor):
                return x if isinstance(x, np.generic) else np.float32(x)
            view = x.broadcast(shape).permute(order).merged()
            return x.values().flat[0] if x.is_constant and x.size == 1 else view

        walks = tuple(map(walk, operands.values()))
        formula_ = Formula(tuple(operands), formula)
        self._add(Map(self.node, formula_, out.permute(order).merged(), walks))
        return out

    def reduce(self, formula: str, start: np.generic, x: Tensor, axes: Collection[int]) -> Tensor:
        """Fold `x` along `axes`, which stay with size 1. In the formula, x is the total so far."""
        kept = [axis for axis in x.order if axis not in axes]
        order = [*kept, *(axis for axis in x.order if axis in axes)]
        shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape)]
        out = Tensor.empty(start.dtype, shape, order)
        if not x.size:
            return self.map(COPY.body, out, x=start)
        length = x.size // out.size
        if x.permute(order).merged().shape[-1] % length:
            x = self.dense(x, order)
        results, rows = repeat(out.permute(order), length), x.permute(order).merged()
        self._add(Reduce(self.node, Formula(("x", "y"), formula), results, (start, rows), length))
        return out

    def produce(
        self, out: Tensor, run: int, prepare: str, value: str, /, **arguments: Argument
    ) -> Tensor:
        """See `Producer`. `out` is new, and its elements are numbered as they lie in memory."""
        self._add(Producer(self.node, out, run, prepare, value, arguments))
        return out

    def multiply(
        self, out: Tensor, a: Tensor, b: Tensor, window: Window | None = None, exact: bool = False
    ) -> None:
        """See `Product`. `a` and `b` come from `factor`."""
        if b.shape[2]:
            self._add(Product(self.node, out, a, b, window, exact))
        else:
            self.map(COPY.body, out, x=0.0)

    def multiply_packed(self, out: Tensor, a: Tensor, b: Packed) -> None:
        """See `PackedProduct`. Where `a` ends within a block, zeros follow."""
        depth, whole = a.shape[1], Tensor.empty(FLOAT, (a.shape[0], b.depth))
        if a.dtype == FLOAT and a.is_dense and a.size == a.buffer.count == whole.size:
            whole = a
        else:
            self.map(COPY.body, whole.select(1, range(depth)), x=a)
            self.map(COPY.body, whole.select(1, range(depth, b.depth)), x=0.0)
        self._add(PackedProduct(self.node, out, whole, b))

    def call(
        self, outs: Sequence[Tensor], body: str, groups: int, /, **arguments: Argument
    ) -> None:
        """See `Routine`."""
        if groups:
            self._add(Routine(self.node, outs, body, groups, arguments))

    def factor(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """`x` in the type that products read, and dense in `order` if that is given."""
        dtype = HALF if self._half and x.dtype == FLOAT else x.dtype
        if order is None and dtype == x.dtype:
            return x
        if order is None and x.is_constant:  # one copy serves every slice and broadcast of it
            whole = Tensor.whole(x.buffer, [x.buffer.count])
            return replace(x, buffer=self.dense(whole, dtype=dtype).buffer)
        return self.dense(x, x.order if order is None else order, dtype)

    def dense(self, x: Tensor, order: Iterable[int] = (), dtype: DType | None = None) -> Tensor:
        """The same values with no gaps, row-major or in `order`: a copy, unless they lie so."""
        order, dtype = tuple(order) or tuple(range(x.rank)), dtype or x.dtype
        stored = x.permute(order)
        if stored.is_dense and dtype == x.dtype:
            return x
        if x.is_constant:
            copy = stored.derive(_unchanged, dtype, stored.shape)
            return copy.permute(map(order.index, range(x.rank)))
        if (key := (x, dtype, order)) not in self._copies:
            self._copies[key] = self.map(COPY.body, Tensor.empty(dtype, x.shape, order), x=x)
        return self._copies[key]

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.try_reshape(shape) or self.dense(x).reshape(shape)

    def fault_code(self, message: str) -> dict[str, Argument]:
        """Arguments with which a producer fails the request, by `fault[0] = fault_code`."""
        if not self.faults:
            self.map(COPY.body, self.fault, x=np.int32(0))
        self.faults.append(message)
        return {"fault": self.fault, "fault_code": len(self.faults)}

    def _add(self, step: Step) -> None:
        if any(max(x.size, x.buffer.count) > MAX_ELEMENTS for x in [*writes(step), *reads(step)]):
            raise ValueError(f"a tensor has over {MAX_ELEMENTS:,} elements; send less at once")
        if any(x.size for x in writes(step)):
            self._written |= {x.buffer: len(self.steps) for x in writes(step)}
            self.steps.append(step)


def _unchanged(array: Array) -> Array:
    return array
