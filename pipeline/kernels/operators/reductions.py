"""Operators that combine the elements along some axes, and the normalizations built on them."""

import math
from collections.abc import Collection
from string import Template
from typing import NamedTuple

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.elementwise import MAXIMUM, MINIMUM
from stageline.pipeline.kernels.operators.operator import FLOAT, Call, axis_of, operator
from stageline.pipeline.kernels.program import Tensor

_THREADS = 32

# One work-group for each row. Its threads take turns along it, and the first joins their parts.
_REDUCE = Template("""
LOCAL float parts[THREADS];
float total = start;
for (int at = THREAD; at < length; at += THREADS) {
    const float next = x[GROUP * length + at];
    total = $combine;
}
parts[THREAD] = total;
BARRIER;
if (THREAD == 0) {
    float total = start;
    for (int at = 0; at < THREADS; at++) {
        const float next = parts[at];
        total = $combine;
    }
    out[GROUP] = total / divisor;
}
""")


class Reduction(NamedTuple):
    formula: str
    start: float
    averages: bool = False


_SUM = Reduction("{x} + {y}", 0.0)
_MEAN = Reduction("{x} + {y}", 0.0, averages=True)
_MAX = Reduction(MAXIMUM, -math.inf)
_MIN = Reduction(MINIMUM, math.inf)
_REDUCTIONS = {"ReduceSum": _SUM, "ReduceMean": _MEAN, "ReduceMax": _MAX, "ReduceMin": _MIN}
_POOLS = {"GlobalAveragePool": _MEAN, "GlobalMaxPool": _MAX}


def _reduce(builder: Builder, how: Reduction, x: Tensor, axes: Collection[int]) -> Tensor:
    """The reduced axes stay, with size 1."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    out = Tensor.empty(FLOAT, (size if axis in kept else 1 for axis, size in enumerate(x.shape)))
    length = math.prod(x.shape[axis] for axis in axes)
    builder.launch(
        _REDUCE.substitute(combine=how.formula.format(x="total", y="next")),
        out.size,
        _THREADS,
        out=out,
        x=builder.dense(x.permute([*kept, *sorted(axes)])),
        length=length,
        start=how.start,
        divisor=float(length if how.averages and length else 1),
    )
    return out


@operator(*_REDUCTIONS, on_host=[1])
def reduction(builder: Builder, call: Call) -> Tensor:
    x = call.floats(0)
    axes = {axis_of(axis, x.rank) for axis in call.integers(1, "axes")}
    if not axes and call.attribute("noop_with_empty_axes"):
        return x
    axes = axes or set(range(x.rank))
    out = _reduce(builder, _REDUCTIONS[call.node.op_type], x, axes)
    if call.attribute("keepdims", 1):
        return out
    return out.permute(axis for axis in range(x.rank) if axis not in axes)


@operator(*_POOLS)
def global_pool(builder: Builder, call: Call) -> Tensor:
    x = call.floats(0)
    if x.rank < 3:
        raise ValueError(f"{list(x.shape)} has no axis to pool after the batch and the channels")
    return _reduce(builder, _POOLS[call.node.op_type], x, range(2, x.rank))


@operator("Softmax")
def softmax(builder: Builder, call: Call) -> Tensor:
    x = call.floats(0)
    if call.opset >= 13:
        axis = axis_of(call.attribute("axis", -1), x.rank)
        axes = range(axis, axis + 1)
    else:
        axes = range(axis_of(call.attribute("axis", 1), x.rank), x.rank)
    powers = builder.map("exp({x} - {top})", FLOAT, x=x, top=_reduce(builder, _MAX, x, axes))
    return builder.map("{x} / {y}", FLOAT, x=powers, y=_reduce(builder, _SUM, powers, axes))


@operator("LayerNormalization")
def layer_normalization(builder: Builder, call: Call) -> Tensor:
    x = call.floats(0)
    axes = range(axis_of(call.attribute("axis", -1), x.rank), x.rank)
    centred = builder.map("{x} - {y}", FLOAT, x=x, y=_reduce(builder, _MEAN, x, axes))
    squares = builder.map("{x} * {y}", FLOAT, x=centred, y=centred)
    bias = {"bias": call.floats(2)} if call.has(2) else {}
    return builder.map(
        "{x} / sqrt({variance} + epsilon) * {scale}" + (" + {bias}" if bias else ""),
        Tensor.empty(FLOAT, x.shape),
        x=centred,
        variance=_reduce(builder, _MEAN, squares, axes),
        epsilon=call.attribute("epsilon", 1e-5),
        scale=call.floats(1),
        **bias,
    )
