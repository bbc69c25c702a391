"""Operators that rearrange elements. Most of them only make another view of the same buffer."""

import math
from itertools import accumulate, pairwise

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import Call, axis_of, operator
from stageline.pipeline.kernels.tensor import Tensor

VIEWS = (
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


@operator("Identity")
def identity(builder: Builder, call: Call) -> Tensor:
    return call.tensor(0)


@operator("Reshape", on_host=[1])
def reshape(builder: Builder, call: Call) -> Tensor:
    x, asked = call.tensor(0), call.integers(1)
    keep_zeros = call.attribute("allowzero", 0)
    shape = [size if size or keep_zeros else x.shape[axis] for axis, size in enumerate(asked)]
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {list(x.shape)} to {asked}")
    return builder.reshape(x, shape)


@operator("Flatten")
def flatten(builder: Builder, call: Call) -> Tensor:
    x, axis = call.tensor(0), call.attribute("axis", 1)
    if abs(axis) > x.rank:
        raise ValueError(f"cannot flatten {list(x.shape)} at axis {axis}")
    return builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", on_host=[1])
def squeeze(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    axes = {axis_of(axis, x.rank) for axis in call.integers(1, "axes")} or ones
    if not axes <= ones:
        raise ValueError(f"cannot squeeze axes {sorted(axes)} of {list(x.shape)}")
    return x.permute(axis for axis in range(x.rank) if axis not in axes)


@operator("Unsqueeze", on_host=[1])
def unsqueeze(builder: Builder, call: Call) -> Tensor:
    x, asked = call.tensor(0), call.integers(1, "axes")
    axes = {axis_of(axis, x.rank + len(asked)) for axis in asked}
    if len(axes) != len(asked):
        raise ValueError(f"axes {asked} name one axis twice")
    for axis in sorted(axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    order = list(call.attribute("perm", range(x.rank)[::-1]))
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{order} is not an order of the axes of {list(x.shape)}")
    return x.permute(order)


@operator("Expand", on_host=[1])
def expand(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    return x.broadcast(np.broadcast_shapes(x.shape, tuple(call.integers(1))))


@operator("Slice", on_host=[1, 2, 3, 4])
def slice_(builder: Builder, call: Call) -> Tensor:
    x, starts, ends = call.tensor(0), call.integers(1, "starts"), call.integers(2, "ends")
    axes = call.integers(3, "axes") or range(len(starts))
    steps = call.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(axis, x.rank)
        size = x.shape[axis]
        # ONNX clamps the start to the first element where Python would give nothing, and ONNX
        # Runtime takes the largest integer for "to the end" in either direction.
        to_the_end = end in (2**31 - 1, 2**63 - 1)
        x = x.select(axis, range(size)[max(start, -size) : None if to_the_end else end : step])
    return x


@operator("Split", on_host=[1])
def split(builder: Builder, call: Call) -> list[Tensor]:
    x, count = call.tensor(0), len(call.node.outputs)
    axis = axis_of(call.attribute("axis", 0), x.rank)
    length = x.shape[axis]
    sizes = call.integers(1, "split")
    if not sizes:
        sizes = [-(-length // count)] * count
        if call.opset >= 18:  # the last part may be shorter
            sizes[-1] = length - sum(sizes[:-1])
    if len(sizes) != count or sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"cannot split {length} elements into {count} parts as {sizes}")
    return [x.select(axis, range(*ends)) for ends in pairwise([0, *accumulate(sizes)])]


@operator("Concat")
def concat(builder: Builder, call: Call) -> Tensor:
    parts = call.tensors()
    axis = axis_of(call.attribute("axis"), parts[0].rank)
    if len({part.rank for part in parts}) == 1:  # one that adds nothing may have any other sizes
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any(p.shape != (*before, p.shape[axis], *after) for p in parts):
        raise ValueError(f"cannot join {[list(part.shape) for part in parts]} along axis {axis}")
    ends = [0, *accumulate(part.shape[axis] for part in parts)]
    out = Tensor.empty(first.dtype, (*before, ends[-1], *after), first.order)
    for part, (start, end) in zip(parts, pairwise(ends), strict=True):
        builder.map("x", out.select(axis, range(start, end)), x=part)
    return out


@operator("Tile", on_host=[1])
def tile(builder: Builder, call: Call) -> Tensor:
    x, repeats = call.tensor(0), call.integers(1)
    if len(repeats) != x.rank or min(repeats, default=0) < 0:
        raise ValueError(f"cannot repeat {list(x.shape)} by {repeats}")
    pairs = list(zip(repeats, x.shape, strict=True))
    for axis in range(x.rank):
        x = x.unsqueeze(2 * axis)
    copies = x.broadcast(tuple(size for pair in pairs for size in pair))
    return builder.reshape(copies, [times * size for times, size in pairs])


@operator("DepthToSpace")
def depth_to_space(builder: Builder, call: Call) -> Tensor:
    x, block = call.tensor(0), call.attribute("blocksize")
    images, channels, height, width = x.shape
    if channels % block**2:
        raise ValueError(f"{channels} channels do not make blocks of {block} x {block}")
    channels //= block**2
    if call.attribute("mode", "DCR") == "DCR":
        x = x.reshape((images, block, block, channels, height, width)).permute((0, 3, 4, 1, 5, 2))
    else:
        x = x.reshape((images, channels, block, block, height, width)).permute((0, 1, 4, 2, 5, 3))
    return builder.reshape(x, (images, channels, height * block, width * block))


@operator("SpaceToDepth")
def space_to_depth(builder: Builder, call: Call) -> Tensor:
    x, block = call.tensor(0), call.attribute("blocksize")
    images, channels, height, width = x.shape
    if height % block or width % block:
        raise ValueError(f"{height} x {width} pixels do not make blocks of {block} x {block}")
    height, width = height // block, width // block
    order = (0, 3, 5, 1, 2, 4) if call.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape((images, channels, height, block, width, block)).permute(order)
    return builder.reshape(x, (images, channels * block**2, height, width))
