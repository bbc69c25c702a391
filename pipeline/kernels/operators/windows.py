"""Convolution and pooling: a window slides over an image.

Images lie with their channels innermost, where a vector or a warp reads them side by side. The
results lie so too, and keep ONNX's order of axes only as a view.
"""

import math
from collections.abc import Sequence

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import (
    Call,
    Limits,
    NodeContext,
    along,
    operator,
)
from stageline.pipeline.kernels.steps import Argument, Slide, Window
from stageline.pipeline.kernels.tensor import FLOAT, Tensor


def _has_same_padding(context: NodeContext) -> bool:
    return bool(context.attribute("auto_pad", "").startswith("SAME"))


def _is_disputed(context: NodeContext) -> bool:
    """The standard and ONNX Runtime disagree on these."""
    overhangs = context.attribute("ceil_mode") and context.attribute("count_include_pad")
    is_dilated = max(context.attribute("dilations", [1])) > 1
    return is_dilated and (overhangs or _has_same_padding(context))


LIMITS: Limits = {"dilated, with `auto_pad` or a counted overhang": _is_disputed}


@operator("Conv", limits=LIMITS)
def conv(builder: Builder, call: Call) -> Tensor:
    return _convolve(builder, call, *fit_weights(call, call.tensor(1)))


def fit_weights(call: Call, weights: Tensor) -> tuple[Window, Tensor]:
    """A convolution's window, and its weights as [groups, filters, channels, *taps]."""
    image, groups = call.tensor(0), call.attribute("group", 1)
    window = Window(tuple(_fit(call, each) for each in _slides(call, image, weights.shape[2:])))
    filters, channels, *taps = weights.shape
    if image.shape[1] != channels * groups or filters % groups:
        raise ValueError(f"weights {list(weights.shape)} do not fit input {list(image.shape)}")
    return window, weights.reshape((groups, filters // groups, channels, *taps))


@operator("ConvTranspose")
def conv_transpose(builder: Builder, call: Call) -> Tensor:
    image, weights, groups = call.tensor(0), call.tensor(1), call.attribute("group", 1)
    slides = _slides(call, image, weights.shape[2:])
    fitted = tuple(_fit_transposed(call, i, each) for i, each in enumerate(slides))
    window = Window(fitted, transposed=True)
    channels, filters, *taps = weights.shape
    if image.shape[1] != channels or channels % groups:
        raise ValueError(f"weights {list(weights.shape)} do not fit input {list(image.shape)}")
    grouped = weights.reshape((groups, channels // groups, filters, *taps))
    return _convolve(builder, call, window, grouped.permute((0, 2, 1, *range(3, grouped.rank))))


def _convolve(builder: Builder, call: Call, window: Window, weights: Tensor) -> Tensor:
    """`weights` is [groups, filters, channels, *taps]."""
    image, (groups, filters, channels, *_) = call.tensor(0), weights.shape
    last, taps = _channels_last(image), range(3, weights.rank)
    if filters == channels == 1:  # a product would have one column
        out = depthwise(builder, image, window, weights)
    else:
        out = Tensor.empty(FLOAT, (image.shape[0], groups * filters, *_sizes(window)), last)
        order, depth = (0, 1, *taps, 2), window.taps * channels
        b = builder.factor(weights, order).permute(order).reshape((1, groups, filters, depth))
        a = builder.factor(image, last).permute(last)
        pixels = out.shape[0] * math.prod(_sizes(window))
        rows = out.permute(last).reshape((1, pixels, groups, filters)).permute((0, 2, 1, 3))
        if _is_pointwise(window):
            a = a.reshape((1, pixels, groups, channels)).permute((0, 2, 1, 3))
            builder.multiply(rows, a, b.permute((0, 1, 3, 2)))
        else:
            builder.multiply(rows, a, b.permute((0, 1, 3, 2)), window)
    if not call.has(2):
        return out
    return builder.map("x + y", FLOAT, x=out, y=along(1, out.rank, call.tensor(2), out.shape[1]))


def depthwise(builder: Builder, image: Tensor, window: Window, weights: Tensor) -> Tensor:
    """`weights` is [channels, 1, 1, *taps]."""
    weights = builder.dense(weights, (*range(3, weights.rank), 0, 1, 2))
    fold = "multiply_add(x, weights(tap * channels + channel + at), sums[at])"
    return _sweep(builder, image, window, "0.0f", fold, "sums[at]", weights=weights)


def unfold(builder: Builder, image: Tensor, window: Window, groups: int) -> Tensor:
    """The matrices that a `Product` with this window leaves unbuilt: [1, groups, pixels, depth]."""
    last, channels = _channels_last(image), image.shape[1] // groups
    pixels = image.shape[0] * math.prod(_sizes(window))
    shape, image = (1, pixels, groups, window.taps * channels), builder.dense(image, last)
    if _is_pointwise(window):
        return image.permute(last).reshape(shape).permute((0, 2, 1, 3))
    prepare = f"""
const int tap = first / channels % taps, group = first / channels / taps % groups;
{window.locate("first / channels / taps / groups")}
const int from = inside ? (pixel * groups + group) * channels + first % channels : 0;"""
    sizes = {"channels": channels, "groups": groups, "taps": window.taps, **window.arguments}
    if not image.size:
        return Tensor.constant(np.zeros((), FLOAT)).broadcast(shape).permute((0, 2, 1, 3))
    out, value = Tensor.empty(FLOAT, shape), "inside ? image(from + at) : 0.0f"
    builder.produce(out, channels, prepare, value, image=image, **sizes)
    return out.permute((0, 2, 1, 3))


@operator("MaxPool", limits={**LIMITS, "with indices": lambda context: context.gives(1)})
def max_pool(builder: Builder, call: Call) -> Tensor:
    value = "seen ? sums[at] : -3.402823466e38f"  # a dilated window can miss the image
    return _pool(builder, call, "-INFINITY", "x > sums[at] ? x : sums[at]", value)


@operator("AveragePool", limits=LIMITS)
def average_pool(builder: Builder, call: Call) -> Tensor:
    # Before opset 19, the CPU counts all of a window that is larger than the padded image.
    area = "with_padding" if call.attribute("ceil_mode") or call.opset >= 19 else "taps"
    count = area if call.attribute("count_include_pad") else "seen"
    return _pool(builder, call, "0.0f", "sums[at] + x", f"sums[at] / max({count}, 1)")


def _pool(builder: Builder, call: Call, start: str, fold: str, value: str) -> Tensor:
    image = call.tensor(0)
    slides = _slides(call, image, call.attribute("kernel_shape"))
    window = Window(tuple(_fit(call, slide) for slide in slides))
    return _sweep(builder, image, window, start, fold, value)


def _sweep(
    builder: Builder,
    image: Tensor,
    window: Window,
    start: str,
    fold: str,
    value: str,
    **more: Argument,
) -> Tensor:
    """Fold each channel's elements `x` under the window into `sums[at]`."""
    prepare = f"""
const int channel = first % channels;
int seen = 0, with_padding = 0;
float sums[SPAN];
for (int at = 0; at < count; at++) sums[at] = {start};
for (int tap = 0; tap < taps; tap++) {{
    {window.locate("first / channels")}
    seen += inside;
    with_padding += padded;
    if (inside) VECTORIZE for (int at = 0; at < count; at++) {{
        const float x = image(pixel * channels + channel + at);
        sums[at] = {fold};
    }}
}}"""
    out = Tensor.empty(FLOAT, (*image.shape[:2], *_sizes(window)), _channels_last(image))
    image, channels = builder.dense(image, _channels_last(image)), image.shape[1]
    more |= {"image": image, "channels": channels, "taps": window.taps, **window.arguments}
    return builder.produce(out, channels, prepare, value, **more)


def _channels_last(image: Tensor) -> tuple[int, ...]:
    return 0, *range(2, image.rank), 1


def _is_pointwise(window: Window) -> bool:
    return all(slide == (slide.size, 1, 1, 1, 0, 0, slide.size) for slide in window.slides)


def _sizes(window: Window) -> list[int]:
    return [slide.out for slide in window.slides]


def _slides(call: Call, image: Tensor, windows: Sequence[int]) -> list[Slide]:
    """The slides as the node gives them, with no size of the output yet."""
    rank = len(windows)
    if not rank or image.rank != rank + 2 or min(windows) < 1:
        raise ValueError(f"a window of {list(windows)} does not fit input {list(image.shape)}")
    explicit = call.attribute("auto_pad", "") in ("", "NOTSET")
    pads = (explicit and call.attribute("pads")) or [0] * 2 * rank
    axes = zip(
        image.shape[2:],
        windows,
        call.attribute("strides", [1] * rank),
        call.attribute("dilations", [1] * rank),
        pads[:rank],
        pads[rank:],
        [0] * rank,
        strict=True,
    )
    return [Slide(*axis) for axis in axes]


def _split_padding(call: Call, padding: int) -> tuple[int, int]:
    """The padding before and after. The halves are rounded towards zero, as on the CPU."""
    before = int((padding + (call.attribute("auto_pad") != "SAME_UPPER")) / 2)
    return before, padding - before


def _fit(call: Call, slide: Slide) -> Slide:
    """Work out the automatic padding and the size of the output."""
    size, window, stride, dilation, before, after, _ = slide
    reach, pools = (window - 1) * dilation + 1, call.node.op_type.endswith("Pool")
    if _has_same_padding(call):
        padding = (-(-size // stride) - 1) * stride + reach - size
        # Long strides leave pixels over. The CPU's convolutions share out one fewer of those.
        before, _ = _split_padding(call, padding + (padding < 0 and not pools))
        after = padding - before
    room = before + size + after - reach
    out = int(room / stride) + 1  # towards zero, so a pool's only window may overhang
    # Rounding up adds a partial window, unless it would start in the padding.
    if call.attribute("ceil_mode") and max(room, 0) % stride and out * stride < before + size:
        out += 1
    if (out if pools else room) < 0:
        raise ValueError(f"a window of {reach} does not fit in {size} elements and their padding")
    return slide._replace(before=before, after=after, out=out)


def _fit_transposed(call: Call, axis: int, slide: Slide) -> Slide:
    """Like `_fit` for a transposed convolution, where padding is cut off the output."""
    size, window, stride, dilation, before, after, _ = slide
    rank = call.tensor(0).rank - 2
    extra = call.attribute("output_padding", [0] * rank)[axis]
    full = (size - 1) * stride + (window - 1) * dilation + 1 + extra
    if asked := call.attribute("output_shape"):
        out = asked[axis - rank]
        before, after = _split_padding(call, max(full - out, 0))
    else:
        if _has_same_padding(call):
            before, after = _split_padding(call, max(full - size * stride, 0))
        out = full - before - after
    if out < 1 or size < 1:
        raise ValueError(f"nothing is left of {size} elements once the padding is cut off")
    return slide._replace(before=before, after=after, out=out)
