"""The operators on weights of a few bits, which stay that small on the device."""

import math

from stageline.pipeline.graph.blocked import BLOCK_SIZES
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import Call, NodeContext, along, operator
from stageline.pipeline.kernels.packed import PANEL, Packed
from stageline.pipeline.kernels.tensor import FLOAT, Tensor

_LIMITS = {
    "for other than 2, 4 or 8 `bits`, or blocks over 512": lambda context: (
        _bits(context) not in (2, 4, 8) or _block(context) not in BLOCK_SIZES
    )
}

# Unlike Gather, it gives zeros for an index that is out of range.
_LOOKUP = f"""
i64 index = indices(first / width);
if (index < 0) index += length;
const int valid = index >= 0 && index < length, row = valid ? (int)index : 0, k = first % width;
const int lane = row % {PANEL}, each = 32 / bits;
const int own = (row / {PANEL} * blocks + k / block) * {PANEL} + lane;
const int from = row / {PANEL} * (blocks * block / each);
"""
_CODE = f"(float)CODE(codes((from + (k + at) / each) * {PANEL} + lane), (k + at) % each, bits)"


@operator(
    "com.microsoft.MatMulNBits",
    on_host=[1, 2, 3],
    limits={
        **_LIMITS,
        "with `g_idx` or `weight_prepacked`": lambda context: (
            context.has(4) or context.attribute("weight_prepacked")
        ),
    },
)
def matmul_n_bits(builder: Builder, call: Call) -> Tensor:
    a, depth, columns = call.tensor(0), call.attribute("K"), call.attribute("N")
    if a.shape[-1:] != (depth,):
        raise ValueError(f"cannot multiply {list(a.shape)} by {[depth, columns]}")
    out, rows = Tensor.empty(FLOAT, (*a.shape[:-1], columns)), math.prod(a.shape[:-1])
    if call.tensor(1).size:
        whole = -(-depth // _block(call)) * _block(call)
        b = _packed(builder, call, call.tensor(1), columns, whole)
        builder.multiply_packed(out.reshape((rows, columns)), builder.reshape(a, (rows, depth)), b)
    else:  # the projection is left out
        builder.map("x", out, x=0.0)
    if not call.has(5):
        return out
    return builder.map("x + y", FLOAT, x=out, y=along(0, 1, call.tensor(5), columns))


def _is_no_table(context: NodeContext) -> bool:
    shape, axes = context.input(0).shape, (("gather_axis", 0), ("quantize_axis", 1))
    usual = all(context.attribute(name, axis) in (axis, axis - 2) for name, axis in axes)
    return not usual or (shape is not None and len(shape) != 2)


@operator(
    "com.microsoft.GatherBlockQuantized",
    on_host=[0, 2, 3],
    limits={**_LIMITS, "for other than rows of a matrix with blocks along them": _is_no_table},
)
def gather_block_quantized(builder: Builder, call: Call) -> Tensor:
    """A table that is also the weight of a product is on the device once."""
    codes, indices = call.tensor(0), builder.dense(call.tensor(1))
    if codes.rank != 2 or not codes.size:
        raise ValueError(f"its table of {list(codes.shape)} is not a matrix")
    length, width = codes.shape[0], codes.shape[1] * 8 // _bits(call)
    table = _packed(builder, call, codes, length, width)
    return builder.produce(
        Tensor.empty(FLOAT, (*indices.shape, width)),
        math.gcd(width, table.block),
        _LOOKUP,
        f"valid ? ({_CODE}{' - zeros(own)' if table.zeros else ''}) * scales(own) : 0.0f",
        indices=indices,
        length=length,
        width=width,
        bits=table.bits,
        block=table.block,
        blocks=table.scales.shape[1],
        **table.tensors,
    )


def _packed(builder: Builder, call: Call, codes: Tensor, columns: int, depth: int) -> Packed:
    """Both operators have their scales and their zeros as inputs 2 and 3."""
    bits, block = _bits(call), _block(call)
    blocks = -(-depth // block)

    def matrix(x: Tensor, name: str, length: int) -> Tensor:
        if x.size != columns * length:
            raise ValueError(f"its {name} are {list(x.shape)}, and not {[columns, length]}")
        return builder.reshape(x, (columns, length))

    zeros = call.tensor(3) if call.has(3) else None
    if zeros:
        length = blocks if zeros.dtype.kind == "f" else -(-blocks * bits // 8)
        zeros = matrix(zeros, "zero points", length)
    codes = matrix(codes, "weights", depth * bits // 8)
    return Packed.of(codes, matrix(call.tensor(2), "scales", blocks), zeros, bits, block)


def _bits(context: NodeContext) -> int:
    return int(context.attribute("bits", 4))


def _block(context: NodeContext) -> int:
    return int(context.attribute("block_size", 128))
