"""Convolution and pooling: a window slides over an image. A line is an image of one row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import FLOAT, Call, operator
from stageline.pipeline.kernels.operators.tiles import multiply, product_kernel
from stageline.pipeline.kernels.program import Tensor
from stageline.proto.errors import ConfigError

# A matrix product whose right operand is never built: column n is the window at output pixel n.
# Each image and group of channels is one batch.
_CONV = product_kernel(
    prepare="""
const int y0 = n / out_x * stride_y - before_y, x0 = n % out_x * stride_x - before_x;
const int filter = (batch % groups * M + m) * K;
int plane = batch * (K / (window_y * window_x)), tap_y = 0, tap_x = 0;""",
    load_a="a_mk = weights[filter + k];",
    load_b="""
const int y = y0 + tap_y * dilation_y, x = x0 + tap_x * dilation_x;
if (y >= 0 && y < size_y && x >= 0 && x < size_x) b_kn = image[(plane * size_y + y) * size_x + x];
if (++tap_x == window_x) { tap_x = 0; tap_y++; }  // k counts up by one, so nothing need divide it
if (tap_y == window_y) { tap_y = 0; plane++; }""",
)

_POOL = """
const int plane = i / out_x / out_y;
const int y0 = i / out_x % out_y * stride_y - before_y, x0 = i % out_x * stride_x - before_x;
float top = -3.402823466e38f, sum = 0.0f;
int inside = 0, padded = 0;
for (int y = y0; y < y0 + window_y * dilation_y && y < size_y + after_y; y += dilation_y)
    for (int x = x0; x < x0 + window_x * dilation_x && x < size_x + after_x; x += dilation_x) {
        padded++;
        if (y < 0 || y >= size_y || x < 0 || x >= size_x) continue;
        const float value = image[(plane * size_y + y) * size_x + x];
        top = value > top ? value : top;
        sum += value;
        inside++;
    }
"""


class Slide(NamedTuple):
    """How the window moves along one axis. The defaults are those of an axis that is not there."""

    size: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    out: int = 1


@operator("Conv")
def conv(builder: Builder, call: Call) -> Tensor:
    image, weights = builder.dense(call.floats(0)), builder.dense(call.floats(1))
    slides = _slides(call, image, weights.shape[2:])
    groups, filters, channels = call.attribute("group", 1), *weights.shape[:2]
    if image.shape[1] != channels * groups or filters % groups:
        raise ValueError(f"weights {list(weights.shape)} do not fit input {list(image.shape)}")
    out = Tensor.empty(FLOAT, (image.shape[0], filters, *(slide.out for slide in slides)))
    multiply(
        builder,
        _CONV,
        out.reshape((image.shape[0] * groups, filters // groups, math.prod(out.shape[2:]))),
        math.prod(weights.shape[1:]),
        image=image,
        weights=weights,
        groups=groups,
        **_arguments(slides),
    )
    if not call.has(2):
        return out
    bias = builder.dense(call.floats(2))
    if bias.shape != (filters,):
        raise ValueError(f"a bias of {list(bias.shape)} does not fit {filters} filters")
    return builder.map("{x} + {y}", FLOAT, x=out, y=bias.reshape((filters, *[1] * len(slides))))


@operator("MaxPool", "AveragePool")
def pool(builder: Builder, call: Call) -> Tensor:
    image = builder.dense(call.floats(0))
    slides = _slides(call, image, call.attribute("kernel_shape"))
    out = Tensor.empty(FLOAT, (*image.shape[:2], *(slide.out for slide in slides)))
    average = "sum / padded" if call.attribute("count_include_pad") else "inside ? sum / inside : 0"
    result = "top" if call.node.op_type == "MaxPool" else average
    builder.for_each(
        f"{_POOL}out[i] = {result};", out.size, out=out, image=image, **_arguments(slides)
    )
    return out


def _slides(call: Call, image: Tensor, windows: Sequence[int]) -> list[Slide]:
    rank = len(windows)
    if rank not in (1, 2):
        raise ConfigError(f"GPU stages have it in 1 and 2 dimensions, not in {rank}")
    if image.rank != rank + 2:
        raise ValueError(f"its input {list(image.shape)} should have {rank + 2} dimensions")
    pads = call.attribute("pads", [0] * 2 * rank)
    axes = zip(
        image.shape[2:],
        windows,
        call.attribute("strides", [1] * rank),
        call.attribute("dilations", [1] * rank),
        pads[:rank],
        pads[rank:],
        strict=True,
    )
    return [_fit(call, Slide(*axis)) for axis in axes]


def _fit(call: Call, slide: Slide) -> Slide:
    """Work out the automatic padding and the size of the output."""
    size, window, stride, dilation, before, after, _ = slide
    reach = (window - 1) * dilation + 1
    padding = call.attribute("auto_pad", "NOTSET")
    if padding.startswith("SAME"):
        total = (-(-size // stride) - 1) * stride + reach - size
        if dilation > 1 or window < stride:  # the standard and ONNX Runtime disagree on these
            raise ConfigError("GPU stages need explicit `pads` for a dilated or skipping window")
        before = total // 2 if padding == "SAME_UPPER" else total - total // 2
        after = total - before
    room = before + size + after - reach
    out = room // stride + 1
    # Rounding up adds a partial window, unless it would start in the padding.
    if call.attribute("ceil_mode") and room % stride and out * stride < before + size:
        out += 1
    if out < 1:
        raise ValueError(f"a window of {reach} does not fit in {size} elements and their padding")
    return slide._replace(before=before, after=after, out=out)


def _arguments(slides: Sequence[Slide]) -> dict[str, int]:
    return {
        f"{field}_{axis}": value
        for axis, slide in zip("yx", [Slide(), *slides][-2:], strict=True)
        for field, value in slide._asdict().items()
    }
