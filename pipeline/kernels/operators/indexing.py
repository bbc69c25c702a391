"""Operators that pick elements by index. One out of range is taken for 0, and fails the request."""

import math

import numpy as np

from stageline.common.arrays import Array, Shape
from stageline.pipeline.graph.graph import label
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import Call, axis_of, operator
from stageline.pipeline.kernels.steps import Argument, Operand
from stageline.pipeline.kernels.tensor import INT, Tensor

_PROBLEM = "an index is out of bounds for shape {}"
# A negative index counts from the end. See `to_int64` for why it is not compared with 0.
CHECK_INDEX = """
index += index >> 63 & length;
if ((u64)index >= (u64)length) { fault[0] = fault_code; valid = 0; }
"""
_GATHER = f"""
i64 index = indices(first / inner % picks);
int valid = 1;
{CHECK_INDEX}
const int from = valid ? (first / inner / picks * length + (int)index) * inner + first % inner : 0;
"""
_LOOK_UP = """
const int id = indices(first / inner), valid = id >= 0 && id < length;
if (!valid) fault[0] = fault_code;
const int from = valid ? id * inner + first % inner : 0;
"""
# Both walk the output's axes, in which x has its own strides.
_GATHER_ELEMENTS = f"""
i64 index = indices(first);
int valid = 1, from = 0;
{CHECK_INDEX}
for (int axis = rank - 1, rest = first; axis >= 0; rest /= sizes(axis--))
    from += (axis == along ? (valid ? (int)index : 0) : rest % sizes(axis)) * steps(axis);
"""
_GATHER_ND = f"""
int valid = 1, from = first / inner / picks;
for (int axis = 0; axis < rank; axis++) {{
    const int length = lengths(axis);
    i64 index = indices(first / inner * rank + axis);
    {CHECK_INDEX}
    from = valid ? from * length + (int)index : 0;
}}
from = from * inner + first % inner;
"""


@operator("Gather")
def gather(builder: Builder, call: Call) -> Tensor:
    x, indices, known = call.tensor(0), call.tensor(1), call.known(1)
    axis = axis_of(call.attribute("axis", 0), x.rank)
    length, after = x.shape[axis], x.shape[axis + 1 :]
    shape = *x.shape[:axis], *indices.shape, *after
    if known is not None and known.size == 1 and -length <= known.item() < length:
        return x.select(axis, range(length)[known.item() :][:1]).reshape(shape)
    inner = math.prod(after)
    return _gather(
        builder,
        call,
        shape,
        inner,
        _GATHER,
        length=length,
        picks=indices.size,
        inner=inner,
    )


@operator("GatherElements")
def gather_elements(builder: Builder, call: Call) -> Tensor:
    x, indices = builder.dense(call.tensor(0)), call.tensor(1)
    axis = axis_of(call.attribute("axis", 0), x.rank)
    others = (i for i in range(x.rank) if i != axis)
    if x.rank != indices.rank or any(indices.shape[i] > x.shape[i] for i in others):
        raise ValueError(f"indices of {list(indices.shape)} do not fit {list(x.shape)}")
    return _gather(
        builder,
        call,
        indices.shape,
        1,
        _GATHER_ELEMENTS,
        length=x.shape[axis],
        along=axis,
        rank=x.rank,
        sizes=Tensor.constant(np.array(indices.shape, INT)),
        steps=Tensor.constant(np.array(x.strides, INT)),
    )


@operator("GatherND")
def gather_nd(builder: Builder, call: Call) -> Tensor:
    (x, indices), batches = call.tensors(), call.attribute("batch_dims", 0)
    end = batches + indices.shape[-1]
    if end > x.rank or indices.rank <= batches or x.shape[:batches] != indices.shape[:batches]:
        raise ValueError(f"indices of {list(indices.shape)} do not fit {list(x.shape)}")
    inner = math.prod(x.shape[end:])
    return _gather(
        builder,
        call,
        (*indices.shape[:-1], *x.shape[end:]),
        inner,
        _GATHER_ND,
        lengths=Tensor.constant(np.array(x.shape[batches:end], INT)),
        rank=end - batches,
        picks=math.prod(indices.shape[batches:-1]),
        inner=inner,
    )


def _gather(
    builder: Builder, call: Call, shape: Shape, run: int, prepare: str, **more: Argument
) -> Tensor:
    x, indices = call.tensors()
    return _pick(builder, call, Tensor.empty(x.dtype, shape), run, prepare, x, indices, **more)


def look_up(builder: Builder, call: Call, table: Tensor, ids: Tensor) -> Tensor:
    """The rows of a matrix. Unlike an index of Gather, an id does not count from the end."""
    length, inner = table.shape
    out = Tensor.empty(table.dtype, (*ids.shape, inner))
    return _pick(builder, call, out, inner, _LOOK_UP, table, ids, length=length, inner=inner)


def _pick(
    builder: Builder,
    call: Call,
    out: Tensor,
    run: int,
    prepare: str,
    x: Tensor,
    indices: Tensor,
    /,
    **more: Argument,
) -> Tensor:
    if out.size and not x.size:
        raise ValueError(_PROBLEM.format(list(x.shape)))
    more |= {"x": builder.dense(x), "indices": builder.dense(indices)}
    more |= out_of_bounds(builder, call, x)
    return builder.produce(out, run, prepare, "x(from + at)", **more)


def out_of_bounds(builder: Builder, call: Call, x: Tensor) -> dict[str, Argument]:
    """The arguments that CHECK_INDEX needs, for an index into x."""
    return builder.fault_code(f"{label(call.node)}: {_PROBLEM.format(list(x.shape))}")


def within(builder: Builder, call: Call, x: Tensor, allowed: range, what: str) -> Tensor:
    """The same integers. One that is not `allowed` fails the request."""
    return builder.produce(
        Tensor.empty(x.dtype, x.shape),
        1,
        "if (x(first) < low || x(first) > high) fault[0] = fault_code;",
        "x(first)",
        x=builder.dense(x),
        low=allowed[0],
        high=allowed[-1],
        **builder.fault_code(
            f"{label(call.node)}: {what} is out of bounds: {allowed[0]} to {allowed[-1]}"
        ),
    )


_RESAMPLE = """
const int row = first / inner % picks * taps;
const int from = first / inner / picks * length * inner + first % inner;
"""


def take(builder: Builder, x: Tensor, axis: int, table: Array, fill: Operand) -> Tensor:
    """The elements at `table` along an axis, which is in range or else -1, for `fill`."""
    if not x.size:
        shape = (len(table) if i == axis else size for i, size in enumerate(x.shape))
        return builder.map("x", Tensor.empty(x.dtype, shape), x=fill)
    prepare = "const int index = table(row);"
    value = f"index < 0 ? {'fill(0)' if isinstance(fill, Tensor) else 'fill'}"
    value += " : x(from + max(index, 0) * inner + at)"
    return _resample(builder, x, axis, table[:, None], prepare, value, fill=fill)


def blend(builder: Builder, x: Tensor, axis: int, table: Array, weights: Array) -> Tensor:
    """Along an axis, result i is the sum over j of weights[i, j] times element table[i, j]."""
    prepare = """float sums[SPAN];
for (int at = 0; at < count; at++) sums[at] = 0.0f;
for (int tap = row; tap < row + taps; tap++)
    VECTORIZE for (int at = 0; at < count; at++)
        sums[at] = multiply_add(weights(tap), x(from + table(tap) * inner + at), sums[at]);"""
    shares = Tensor.constant(weights.astype(np.float32))
    return _resample(builder, x, axis, table, prepare, "sums[at]", weights=shares)


def _resample(
    builder: Builder, x: Tensor, axis: int, table: Array, prepare: str, value: str, **more: Operand
) -> Tensor:
    order = x.order  # the result lies as x does
    shape = [len(table) if i == axis else size for i, size in enumerate(x.shape)]
    inner = math.prod(shape[i] for i in order[order.index(axis) + 1 :])
    return builder.produce(
        Tensor.empty(x.dtype, shape, order),
        inner,
        _RESAMPLE + prepare,
        value,
        x=builder.dense(x, order),
        table=Tensor.constant(table.astype(INT)),
        picks=table.shape[0],
        taps=table.shape[1],
        length=x.shape[axis],
        inner=inner,
        **more,
    )


@operator("Pad", on_host=[1, 3])
def pad(builder: Builder, call: Call) -> Tensor:
    x, pads, mode = call.tensor(0), call.integers(1, "pads"), call.attribute("mode", "constant")
    axes = [axis_of(axis, x.rank) for axis in call.integers(3)] or range(x.rank)
    fill = call.tensor(2) if call.has(2) else x.dtype.type(call.attribute("value", 0))
    if len(pads) != 2 * len(axes) or fill.size != 1:
        raise ValueError(f"cannot pad {list(x.shape)} by {pads} with {fill.size} values")
    fill = fill.reshape(()) if isinstance(fill, Tensor) else fill
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        length = x.shape[axis]
        if not 0 <= (total := before + length + after) < 2**31:
            raise ValueError(f"cannot pad {length} elements by {before} and {after}")
        kept = range(length)[max(-before, 0) : max(length + min(after, 0), 0)]
        x, before = x.select(axis, kept), min(max(before, 0), total)
        if len(kept) < total:
            options = {"constant_values": -1} if mode == "constant" else {}
            widths = before, total - before - len(kept)
            table = np.pad(np.arange(len(kept)), widths, mode, **options)
            x = take(builder, x, axis, table, fill)
    return x
