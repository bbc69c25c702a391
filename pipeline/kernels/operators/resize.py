"""Resize, one axis at a time. The host works out which pixels make each result, and their shares.

Positions are computed in float32, step for step as on the CPU, since a nearest pixel can hang on
the last bit.
"""

from collections.abc import Callable, Iterator

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.indexing import blend, take
from stageline.pipeline.kernels.operators.operator import Call, Limits, axis_of, operator
from stageline.pipeline.kernels.tensor import Tensor

_TRANSFORM = "coordinate_transformation_mode"
_TIE = 1e-6  # on the CPU, a position this close to halfway counts as halfway
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LIMITS: Limits = {
    "before opset 11": lambda context: context.opset < 11,
    "with `tf_crop_and_resize`": lambda context: (
        context.attribute(_TRANSFORM) == "tf_crop_and_resize"
    ),
    "for integers, unless `nearest`": lambda context: (
        context.dtype.kind != "f" and context.attribute("mode", "nearest") != "nearest"
    ),
}


@operator("Resize", on_host=[1, 2, 3], limits=_LIMITS)
def resize(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    axes = list(_axes(call, x))
    if all(size == x.shape[axis] for axis, size, _ in axes):
        return x
    for axis, size, scale in axes:
        length = x.shape[axis]
        if scale == 1 or (size == length and call.attribute("antialias")):
            continue
        at = _positions(call.attribute(_TRANSFORM, "half_pixel"), length, size, scale)
        if call.attribute("mode", "nearest") == "nearest":
            table = _ROUNDINGS[call.attribute("nearest_mode", "round_prefer_floor")](at)
            x = take(builder, x, axis, table.clip(0, length - 1), x.dtype.type(0))
        else:
            table, weights = _filter(call, at, length, scale)
            x = blend(builder, x, axis, table.clip(0, length - 1), weights)
    return x


def _axes(call: Call, x: Tensor) -> Iterator[tuple[int, int, np.float32]]:
    """Each axis with its new size and its scale."""
    axes = [axis_of(axis, x.rank) for axis in call.attribute("axes", range(x.rank))]
    lengths = np.array([x.shape[axis] for axis in axes], np.float32)
    sizes, scales = np.array(call.integers(3)), call.known(2)
    if scales is not None and scales.shape == lengths.shape and not sizes.size:
        sizes = np.floor(lengths * scales)
    elif sizes.shape == lengths.shape:
        scales = sizes.astype(np.float32) / np.maximum(lengths, 1)
        if (policy := call.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(lengths * scales + 0.5)
    else:
        raise ValueError(f"it needs either a scale or a size for each of {len(axes)} axes")
    if not np.all((scales >= 0) & (sizes < 2**31) & ((lengths > 0) | (sizes == 0))):
        raise ValueError(f"cannot resize {list(x.shape)} by {scales.tolist()}")
    return zip(axes, map(int, sizes), scales, strict=True)


def _positions(transform: str, length: int, size: int, scale: np.float32) -> Array:
    """Where the centre of each result lies in the input."""
    i = np.arange(size, dtype=np.float32)
    if transform == "asymmetric":
        return i / scale
    if transform == "align_corners":
        return i * np.float32(length - 1) / np.float32(max(size - 1, 1))
    if transform == "tf_half_pixel_for_nn":
        return (i + 0.5) / scale
    if transform == "pytorch_half_pixel" and size == 1:
        return i
    if transform == "half_pixel_symmetric":  # the CPU does only this one's last sum in float64
        share = np.float32(size) / (scale * np.float32(length))
        offset = np.float32(length / 2) * (1 - share)
        return np.asarray(offset + (i.astype(float) + 0.5) / scale - 0.5, np.float32)
    return (i + 0.5) / scale - 0.5


def _filter(call: Call, at: Array, length: int, scale: np.float32) -> tuple[Array, Array]:
    """The pixels around each position, and their weights. Antialiasing widens the filter."""
    cubic, a = call.attribute("mode") == "cubic", call.attribute("cubic_coeff_a", -0.75)
    narrowing = min(float(scale), 1) if call.attribute("antialias") and at.size else 1
    reach = int(np.ceil((2 if cubic else 1) / narrowing))
    table = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(table - at[:, None]) * narrowing
    if cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    else:
        weights = np.maximum(1 - d, 0)
    if call.attribute("exclude_outside"):
        weights *= (table >= 0) & (table < length)
    return table, weights / weights.sum(axis=1, keepdims=True)
