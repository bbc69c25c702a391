"""MatMul and Gemm."""

import math

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import FLOAT, Call, operator
from stageline.pipeline.kernels.operators.tiles import multiply, product_kernel
from stageline.pipeline.kernels.program import Tensor

# The operands are read through their strides, over two batch axes. So the transposed and
# broadcast operands of attention need no copy.
_MATMUL = product_kernel(
    prepare="const int outer = batch / inners, inner = batch % inners;",
    load_a="a_mk = a[outer * a_step0 + inner * a_step1 + m * a_step2 + k * a_step3];",
    load_b="b_kn = b[outer * b_step0 + inner * b_step1 + k * b_step2 + n * b_step3];",
)


@operator("MatMul")
def matmul(builder: Builder, call: Call) -> Tensor:
    a, b = call.floats(0), call.floats(1)
    out = _product(
        builder, a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b
    )
    *batches, rows, columns = out.shape
    return out.reshape((*batches, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


@operator("Gemm")
def gemm(builder: Builder, call: Call) -> Tensor:
    a, b = call.floats(0), call.floats(1)
    if (a.rank, b.rank) != (2, 2):
        raise ValueError(f"{list(a.shape)} and {list(b.shape)} are not both matrices")
    a = a.permute((1, 0)) if call.attribute("transA") else a
    b = b.permute((1, 0)) if call.attribute("transB") else b
    out = _product(builder, a, b)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    if call.has(2) and beta:
        c = call.floats(2).broadcast(out.shape)
        return builder.map("alpha * {x} + beta * {c}", FLOAT, x=out, c=c, alpha=alpha, beta=beta)
    return out if alpha == 1 else builder.map("alpha * {x}", FLOAT, x=out, alpha=alpha)


def _product(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batches = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = Tensor.empty(FLOAT, (*batches, a.shape[-2], b.shape[-1]))
    if b.rank == 2 and a.is_dense:  # one tall matrix fills tiles better than many short ones
        a, batches = a.reshape((math.prod(a.shape[:-1]), a.shape[-1])), ()
    a, b = (_with_two_batch_axes(builder, x.broadcast((*batches, *x.shape[-2:]))) for x in (a, b))
    steps = {f"a_step{axis}": step for axis, step in enumerate(a.strides)}
    steps |= {f"b_step{axis}": step for axis, step in enumerate(b.strides)}
    outers, inners, rows, depth = a.shape
    flat = out.reshape((outers * inners, rows, b.shape[-1]))
    multiply(builder, _MATMUL, flat, depth, a=a, b=b, inners=inners, **steps)
    return out


def _with_two_batch_axes(builder: Builder, x: Tensor) -> Tensor:
    if x.rank > 4:
        return builder.dense(x).reshape((math.prod(x.shape[:-3]), *x.shape[-3:]))
    return x.broadcast((*[1] * (4 - x.rank), *x.shape))
