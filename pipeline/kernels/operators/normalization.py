"""Softmax and the normalizations. They are written as steps, which fusion makes one kernel of."""

from collections.abc import Collection

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import Call, along, axis_of, operator
from stageline.pipeline.kernels.operators.reductions import mean, squares, total
from stageline.pipeline.kernels.tensor import FLOAT, Tensor

# Its steps, by which attention is recognized. A NaN comes through by way of the sum.
SOFTMAX = "y > x ? y : x", "exp(x - top)", "x + y", "power / sum"


def _rows(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    """With `axes` innermost in memory, the maps go the same way as the reductions."""
    return builder.dense(x, sorted(x.order, key=axes.__contains__))


@operator("Softmax", "LogSoftmax")
def softmax_node(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    axis = axis_of(call.attribute("axis", -1 if call.opset >= 13 else 1), x.rank)
    axes = range(axis, axis + 1 if call.opset >= 13 else x.rank)
    return softmax(builder, x, axes, logarithm=call.node.op_type == "LogSoftmax")


def softmax(builder: Builder, x: Tensor, axes: Collection[int], logarithm: bool = False) -> Tensor:
    x = _rows(builder, x, axes)
    top = builder.reduce(SOFTMAX[0], -np.float32("inf"), x, axes)
    powers = builder.map(SOFTMAX[1], FLOAT, x=x, top=top)
    sums = builder.reduce(SOFTMAX[2], np.float32(0), powers, axes)
    if logarithm:
        shifted = builder.map("x - y", FLOAT, x=x, y=top)
        return builder.map("x - log(y)", FLOAT, x=shifted, y=sums)
    return builder.map(SOFTMAX[3], FLOAT, power=powers, sum=sums)


def _scale_down(
    builder: Builder, x: Tensor, axes: Collection[int], epsilon: float
) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square, and the factor that did it."""
    variance = mean(builder, squares(builder, x), axes)
    factor = builder.map("1.0f / sqrt(x + y)", FLOAT, x=variance, y=epsilon)
    return builder.map("x * y", FLOAT, x=x, y=factor), factor


def standardize(builder: Builder, x: Tensor, axes: Collection[int], epsilon: float) -> list[Tensor]:
    """The result, the mean, and the inverse of the standard deviation."""
    x = _rows(builder, x, axes)
    centre = mean(builder, x, axes)
    centred = builder.map("x - y", FLOAT, x=x, y=centre)
    out, factor = _scale_down(builder, centred, axes, epsilon)
    return [out, centre, factor]


def epsilon_of(call: Call) -> float:
    return float(call.attribute("epsilon", 1e-12 if call.node.domain else 1e-5))


def _last_axes(call: Call) -> range:
    rank = call.tensor(0).rank
    return range(axis_of(call.attribute("axis", -1), rank), rank)


def affine(builder: Builder, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return builder.map("x * y", FLOAT, x=x, y=scale.broadcast(x.shape))
    scale, bias = scale.broadcast(x.shape), bias.broadcast(x.shape)
    return builder.map("x * scale + bias", FLOAT, x=x, scale=scale, bias=bias)


@operator("LayerNormalization")
def layer_normalization(builder: Builder, call: Call) -> list[Tensor]:
    out, *statistics = standardize(builder, call.tensor(0), _last_axes(call), epsilon_of(call))
    bias = call.tensor(2) if call.has(2) else None
    return [affine(builder, out, call.tensor(1), bias), *statistics]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(builder: Builder, call: Call) -> list[Tensor]:
    x = _rows(builder, call.tensor(0), _last_axes(call))
    out, factor = _scale_down(builder, x, _last_axes(call), epsilon_of(call))
    return [affine(builder, out, call.tensor(1), None), factor]


@operator("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_normalization(builder: Builder, call: Call) -> list[Tensor]:
    """The result, the two statistics, and the sum that was normalized."""
    x, skip, scale = map(call.tensor, range(3))
    simplified, axes = "Simplified" in call.node.op_type, [axis_of(-1, x.rank)]
    x = builder.map("x + y", FLOAT, x=x, y=skip.broadcast(x.shape))
    if call.has(bias := 3 if simplified else 4):
        x = builder.map("x + y", FLOAT, x=x, y=call.tensor(bias).broadcast(x.shape))
    if simplified:
        out, factor = _scale_down(builder, _rows(builder, x, axes), axes, epsilon_of(call))
        centre, shift = Tensor.constant(np.zeros((), FLOAT)).broadcast(factor.shape), None
    else:
        out, centre, factor = standardize(builder, x, axes, epsilon_of(call))
        shift = call.tensor(3) if call.has(3) else None
    return [affine(builder, out, scale, shift), centre, factor, x]


@operator(
    "InstanceNormalization",
    "GroupNormalization",
    limits={"with a scale for each group": lambda c: c.attribute("num_groups") and c.opset < 21},
)
def group_normalization(builder: Builder, call: Call) -> Tensor:
    x, scale, bias = call.tensors()
    images, channels, *pixels = x.shape
    groups = call.attribute("num_groups", channels) or 1
    if channels % groups:
        raise ValueError(f"{channels} channels do not make {groups} groups")
    grouped = x.reshape((images, groups, channels // groups, *pixels))
    out, *_ = standardize(builder, grouped, range(2, grouped.rank), epsilon_of(call))
    weights = (along(1, x.rank, each, channels) for each in (scale, bias))
    return affine(builder, builder.reshape(out, x.shape), *weights)


@operator("LpNormalization")
def lp_normalization(builder: Builder, call: Call) -> Tensor:
    axes = [axis_of(call.attribute("axis", -1), call.tensor(0).rank)]
    x = _rows(builder, call.tensor(0), axes)
    term, norm = ("fabs(x)", "y") if call.attribute("p", 2) == 1 else ("x * x", "sqrt(y)")
    sums = total(builder, builder.map(term, FLOAT, x=x), axes)
    return builder.map(f"y == 0 ? 0 : x / {norm}", FLOAT, x=x, y=sums)


@operator(
    "BatchNormalization",
    limits={
        "for training": lambda context: context.attribute("training_mode") or context.gives(1),
        "with `spatial` off": lambda context: not context.attribute("spatial", 1),
    },
)
def batch_normalization(builder: Builder, call: Call) -> Tensor:
    x, *weights = call.tensors()
    channels = x.shape[1] if x.rank > 1 else 1
    scale, bias, centre, variance = (along(1, x.rank, each, channels) for each in weights)
    return builder.map(
        "(x - mean) / sqrt(variance + epsilon) * scale + bias",
        FLOAT,
        x=x,
        scale=scale,
        bias=bias,
        mean=centre,
        variance=variance,
        epsilon=epsilon_of(call),
    )
