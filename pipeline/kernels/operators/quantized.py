"""Dynamic quantization, and the products of 8-bit integers.

They run in our kernels for float32, and are still exact. Less its zero point, a factor is at most
255 in size, so a sum of 256 terms stays below 2^24, up to which float32 holds every integer.
Longer sums are cut into such parts, which are added as integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators import windows
from stageline.pipeline.kernels.operators.operator import Call, along, operator
from stageline.pipeline.kernels.operators.products import drop_vector_axes
from stageline.pipeline.kernels.tensor import FLOAT, INT, Tensor

_EXACT_TERMS = 256
_ZERO = Tensor.constant(np.zeros((), INT))
_ROUND = "fmin(fmax(rint({}) + zero, low), high)"


@operator("DynamicQuantizeLinear")
def dynamic_quantize(builder: Builder, call: Call) -> list[Tensor]:
    x = call.tensor(0)

    def extreme(fold: str) -> Tensor:
        """The range includes 0. Rows go first, since one reduction has one work-group."""
        rows = builder.reduce(fold, np.float32(0), x, x.order[-1:])
        return builder.reduce(fold, np.float32(0), rows, range(x.rank)).reshape(())

    least, most = extreme("y < x ? y : x"), extreme("y > x ? y : x")
    scale = builder.map("x == y ? 1.0f : (y - x) / 255.0f", FLOAT, x=least, y=most)
    zero = builder.map("rint(fmin(fmax(-x / y, 0.0f), 255.0f))", call.dtype, x=least, y=scale)
    return [_round(builder, call, "x / scale", x=x, scale=scale, zero=zero), scale, zero]


@operator("MatMulInteger")
def matmul_integer(builder: Builder, call: Call) -> Tensor:
    a, b = call.tensor(0), call.tensor(1)
    return drop_vector_axes(_matmul(builder, a, _zero(call, 2), b, _zero(call, 3)), a, b)


@operator("QLinearMatMul")
def qlinear_matmul(builder: Builder, call: Call) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, *_ = call.tensors()
    sums = _matmul(builder, a, a_zero, b, b_zero)
    return drop_vector_axes(_requantize(builder, call, sums, _by_row(a_scale), b_scale), a, b)


@operator("ConvInteger", limits=windows.LIMITS)
def conv_integer(builder: Builder, call: Call) -> Tensor:
    return _convolve(builder, call, _zero(call, 2), call.tensor(1), _zero(call, 3))


@operator("QLinearConv", limits=windows.LIMITS)
def qlinear_conv(builder: Builder, call: Call) -> Tensor:
    image_scale, image_zero, weights, scale, zero = map(call.tensor, range(1, 6))
    sums = _convolve(builder, call, image_zero, weights, zero)
    if call.has(8):
        bias = along(1, sums.rank, call.tensor(8), sums.shape[1])
        sums = builder.map("(u64)x + y", INT, x=sums, y=bias)
    scale = _by_channel(scale, 1, sums)
    return _requantize(builder, call, sums, _scalar(image_scale), scale)


def _matmul(builder: Builder, a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """A vector counts as a matrix, of one row or one column."""
    a, b = a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batches = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = *batches, a.shape[-2], b.shape[-1]
    a, b_zero = _centre(builder, a, _by_row(a_zero)), b_zero.broadcast(b.shape)
    if b.rank == 2:  # one tall matrix fills tiles better than many short ones
        a, batches = builder.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), ()
    a, b, b_zero = (
        builder.reshape(
            x.broadcast((*batches, *x.shape[-2:])), (1, math.prod(batches), *x.shape[-2:])
        )
        for x in (a, b, b_zero)
    )
    return _multiply(builder, a, b, b_zero, range(4)).reshape(shape)


def _convolve(
    builder: Builder, call: Call, image_zero: Tensor, weights: Tensor, zero: Tensor
) -> Tensor:
    """The windows are written out as a matrix, since a library's convolution may round."""
    window, grouped = windows.fit_weights(call, weights)
    zero = _by_channel(zero, 0, weights).broadcast(weights.shape).reshape(grouped.shape)
    groups, filters, channels, *_ = grouped.shape
    image = _centre(builder, call.tensor(0), _scalar(image_zero))
    if filters == channels == 1 and window.taps <= _EXACT_TERMS:
        sums = windows.depthwise(builder, image, window, _centre(builder, grouped, zero))
        return builder.map("x", INT, x=sums)
    order = 0, *range(3, grouped.rank), 2, 1
    matrices = 1, groups, window.taps * channels, filters
    b, zero = (builder.reshape(x.permute(order), matrices) for x in (grouped, zero))
    a = windows.unfold(builder, image, window, groups)
    sums = _multiply(builder, a, b, zero, (0, 2, 1, 3)).permute((0, 2, 1, 3))
    images = sums.reshape((image.shape[0], *(s.out for s in window.slides), groups * filters))
    return images.permute((0, image.rank - 1, *range(1, image.rank - 1)))


def _multiply(builder: Builder, a: Tensor, b: Tensor, zero: Tensor, order: Sequence[int]) -> Tensor:
    """a @ (b - zero), lying in `order`. All have four axes, and `a` is centred already."""
    total, terms = _ZERO, range(b.shape[2])
    for start in range(0, len(terms) or 1, _EXACT_TERMS):
        some = terms[start : start + _EXACT_TERMS]
        part = Tensor.empty(FLOAT, (*a.shape[:3], b.shape[3]), order)
        centred = _centre(builder, b.select(2, some), zero.select(2, some))
        builder.multiply(part, a.select(3, some), centred, exact=True)
        total = builder.map("(unsigned)(int)x + y", INT, x=part, y=total)
    return total


@dataclass(frozen=True)
class _SubtractZeroPoint:
    """The subtraction of a zero point from a weight. Equal ones let programs share the result."""

    zero: Tensor

    def __call__(self, weight: Array) -> Array:
        return weight.astype(FLOAT) - self.zero.values().astype(FLOAT)


def _centre(builder: Builder, x: Tensor, zero: Tensor) -> Tensor:
    zero = zero.broadcast(x.shape)
    if x.is_constant and zero.is_constant:
        return x.derive(_SubtractZeroPoint(zero), FLOAT, x.shape)
    return builder.map("x - y", FLOAT, x=x, y=zero)


def _requantize(builder: Builder, call: Call, sums: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` and `b` are the factors' scales."""
    a, b = a.broadcast(sums.shape), b.broadcast(sums.shape)
    scale, zero = _scalar(call.tensor(6)), _scalar(call.tensor(7))
    return _round(builder, call, "x * (a * b / scale)", x=sums, a=a, b=b, scale=scale, zero=zero)


def _round(builder: Builder, call: Call, formula: str, **operands: Tensor) -> Tensor:
    """To the type of the node's output, around the operand `zero`."""
    limits = np.iinfo(call.dtype)
    bounds = {"low": float(limits.min), "high": float(limits.max)}
    return builder.map(_ROUND.format(formula), call.dtype, **operands, **bounds)


def _zero(call: Call, position: int) -> Tensor:
    return call.tensor(position) if call.has(position) else _ZERO


def _scalar(x: Tensor) -> Tensor:
    if x.size != 1:
        raise ValueError(f"a scale or zero point of shape {list(x.shape)} is not a single number")
    return x.reshape(())


def _by_row(x: Tensor) -> Tensor:
    return x.unsqueeze(1) if x.rank == 1 else x


def _by_channel(x: Tensor, axis: int, of: Tensor) -> Tensor:
    return x.reshape(()) if x.size == 1 else along(axis, of.rank, x, of.shape[axis])
