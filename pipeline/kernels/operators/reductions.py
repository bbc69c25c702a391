"""Operators that combine the elements along some axes."""

import math
from collections.abc import Callable, Collection

import numpy as np

from stageline.common.arrays import DType
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.arithmetic import MAXIMUM, MINIMUM
from stageline.pipeline.kernels.operators.elementwise import to_int64
from stageline.pipeline.kernels.operators.operator import FLOATS_ONLY, Call, axis_of, operator
from stageline.pipeline.kernels.tensor import FLOAT, LONG, Tensor

Reduction = Callable[[Builder, Tensor, Collection[int]], Tensor]

# Integers are summed in two halves, neither of which can overflow. Given one sign, the halves
# divide one after the other.
_JOIN_HALVES = """
const i64 base = (i64)1 << 32;
high += low / base;
low %= base;
if (high < 0 && low) { high += 1; low -= base; }
const i64 top = high / divisor, rest = (high % divisor * base + low) / divisor;
return top >= base / 2 ? most : top <= -base / 2 ? -most - 1 : top * base + rest;"""
# Either end of the range stands for all that lies beyond it, so the order does not matter.
_SATURATED_PRODUCT = """
const u64 a = (u64)x * ((x > 0) - (x < 0)), b = (u64)y * ((y > 0) - (y < 0)), most = ~(u64)0 / 2;
if (b && a > (most - 1) / (b + !b)) return (x < 0) == (y < 0) ? most : ~most;
return (u64)x * y;"""


def _wide(x: Tensor) -> DType:
    return FLOAT if x.dtype.kind == "f" else x.dtype


def _range(x: Tensor) -> tuple[np.generic, np.generic]:
    if x.dtype.kind in "iu":
        return x.dtype.type(np.iinfo(x.dtype).min), x.dtype.type(np.iinfo(x.dtype).max)
    return (np.False_, np.True_) if x.dtype.kind == "b" else (-np.float32("inf"), np.float32("inf"))


def _count(x: Tensor, axes: Collection[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes) or 1


def total(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    return builder.reduce("x + y", _wide(x).type(0), x, axes)


def largest(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    return builder.reduce(MAXIMUM, _range(x)[0], x, axes)


def smallest(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    return builder.reduce(MINIMUM, _range(x)[1], x, axes)


def mean(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    return builder.map("x / y", FLOAT, x=total(builder, x, axes), y=float(_count(x, axes)))


def squares(builder: Builder, x: Tensor) -> Tensor:
    return builder.map("x * x", FLOAT, x=x)


def _log_sum_exp(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    top = builder.map("isinf(x) ? 0 : x", FLOAT, x=largest(builder, x, axes))
    powers = builder.map("exp(x - y)", FLOAT, x=x, y=top)
    return builder.map("log(x) + y", FLOAT, x=total(builder, powers, axes), y=top)


def _exact_total(builder: Builder, x: Tensor, axes: Collection[int], divisor: int = 1) -> Tensor:
    high, low = (
        total(builder, builder.map(half, LONG, x=x), axes) for half in ("x >> 32", "x & 0xffffffff")
    )
    numbers = {"divisor": np.int64(divisor), "most": _range(x)[1]}
    return builder.map(_JOIN_HALVES, LONG, high=high, low=low, **numbers)


def _saturated(builder: Builder, x: Tensor, y: Tensor) -> Tensor:
    return builder.map(_SATURATED_PRODUCT, LONG, x=x, y=y)


_ANY: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceMax": largest,
    "ReduceMin": smallest,
    "ReduceProd": lambda b, x, axes: b.reduce("x * y", np.float32(1), x, axes),
    "ReduceSumSquare": lambda b, x, axes: total(b, squares(b, x), axes),
    "ReduceL1": lambda b, x, axes: total(b, b.map("x < 0 ? -x : x", x.dtype, x=x), axes),
}
_FLOATS: dict[str, Reduction] = {
    "ReduceL2": lambda b, x, axes: b.map("sqrt(x)", FLOAT, x=total(b, squares(b, x), axes)),
    "ReduceLogSum": lambda b, x, axes: b.map("log(x)", FLOAT, x=total(b, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
# From int64 to int64. They saturate, as on the CPU.
_INTEGERS: dict[str, Reduction] = {
    "ReduceSum": _exact_total,
    "ReduceMean": lambda b, x, axes: _exact_total(b, x, axes, _count(x, axes)),
    "ReduceProd": lambda b, x, axes: b.reduce(_SATURATED_PRODUCT, np.int64(1), x, axes),
    "ReduceSumSquare": lambda b, x, axes: _exact_total(b, _saturated(b, x, x), axes),
    "ReduceL1": lambda b, x, axes: _exact_total(
        b, _saturated(b, x, b.map("x < 0 ? (i64)-1 : 1", LONG, x=x)), axes
    ),
}


@operator(*_ANY, on_host=[1])
@operator(*_FLOATS, on_host=[1], limits=FLOATS_ONLY)
def reduction(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    axes = {axis_of(axis, x.rank) for axis in call.integers(1, "axes")}
    if not axes and not call.attribute("noop_with_empty_axes"):
        axes = set(range(x.rank))
    if x.dtype.kind == "f" or call.node.op_type not in _INTEGERS:
        return _drop(call, (_ANY | _FLOATS)[call.node.op_type](builder, x, axes), axes)
    wide = _INTEGERS[call.node.op_type](builder, to_int64(builder, x), axes)
    low, high = _range(x)
    out = builder.map("x < low ? low : x > high ? high : x", x.dtype, x=wide, low=low, high=high)
    return _drop(call, out, axes)


def _drop(call: Call, x: Tensor, axes: Collection[int]) -> Tensor:
    keep = call.attribute("keepdims", 1)
    return x.permute(axis for axis in range(x.rank) if keep or axis not in axes)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(builder: Builder, call: Call) -> Tensor:
    x, how = call.tensor(0), largest if call.node.op_type == "GlobalMaxPool" else mean
    if x.rank < 3:
        raise ValueError(f"{list(x.shape)} has no axis to pool after the batch and the channels")
    return how(builder, x, range(2, x.rank))


@operator("ArgMax", "ArgMin")
def position_of_extreme(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    axis = axis_of(call.attribute("axis", 0), x.rank)
    length = x.shape[axis]
    if not length and x.shape.count(0) == 1:
        raise ValueError(f"axis {axis} of {list(x.shape)} is empty")
    best = (largest if call.node.op_type == "ArgMax" else smallest)(builder, x, [axis])
    positions = Tensor.constant(np.arange(length).reshape(-1, *[1] * (x.rank - axis - 1)))
    pick, none = (largest, -1) if call.attribute("select_last_index") else (smallest, length)
    hits = builder.map(
        "x == best || x != x ? i : none", LONG, x=x, best=best, i=positions, none=np.int64(none)
    )
    return _drop(call, pick(builder, hits, [axis]), [axis])


@operator("CumSum", on_host=[1])
def cumulative_sum(builder: Builder, call: Call) -> Tensor:
    """Each round doubles how far back an element has summed."""
    x, (axis,) = call.tensor(0), call.integers(1)
    axis = axis_of(axis, x.rank)
    length = x.shape[axis]
    along = range(length)[:: -1 if call.attribute("reverse") else 1]

    def round_(gap: int, start: str, rest: str) -> Tensor:
        out = Tensor.empty(_wide(x), x.shape, x.order)
        head, tail, behind = along[:gap], along[gap:], along[: max(length - gap, 0)]
        builder.map(start, out.select(axis, head), x=x.select(axis, head))
        builder.map(rest, out.select(axis, tail), x=x.select(axis, tail), y=x.select(axis, behind))
        return out

    if call.attribute("exclusive"):
        x = round_(1, "0", "y")
    add = "x + y" if x.dtype.kind == "f" else "(u64)x + y"  # only unsigned sums may wrap
    for doubling in range(max(length - 1, 0).bit_length()):
        x = round_(2**doubling, "x", add)
    return x
