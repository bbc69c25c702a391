"""MatMul and Gemm."""

import math

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import FLOATS_ONLY, Call, operator
from stageline.pipeline.kernels.tensor import FLOAT, Tensor


@operator("MatMul", limits=FLOATS_ONLY)
def matmul(builder: Builder, call: Call) -> Tensor:
    a, b = call.tensors()
    out = product(
        builder, a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b
    )
    return drop_vector_axes(out, a, b)


def drop_vector_axes(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The product `out` of a and b, without the axis that made a matrix of a vector."""
    *batches, rows, columns = out.shape
    return out.reshape((*batches, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


@operator("Gemm", limits=FLOATS_ONLY)
def gemm(builder: Builder, call: Call) -> Tensor:
    a, b = call.tensor(0), call.tensor(1)
    if (a.rank, b.rank) != (2, 2):
        raise ValueError(f"{list(a.shape)} and {list(b.shape)} are not both matrices")
    a = a.permute((1, 0)) if call.attribute("transA") else a
    b = b.permute((1, 0)) if call.attribute("transB") else b
    out = product(builder, a, b)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    if call.has(2) and beta:
        c = call.tensor(2).broadcast(out.shape)
        return builder.map("alpha * x + beta * c", FLOAT, x=out, c=c, alpha=alpha, beta=beta)
    return out if alpha == 1 else builder.map("x * y", FLOAT, x=out, y=alpha)


def product(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    """The factors are read through their strides, so those of attention need no copy."""
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batches = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = Tensor.empty(FLOAT, (*batches, a.shape[-2], b.shape[-1]))
    a, b = builder.factor(a), builder.factor(b)
    if b.rank == 2 and (tall := a.try_reshape((math.prod(a.shape[:-1]), a.shape[-1]))):
        a, batches = tall, ()  # it fills tiles better than many short ones
    two = math.prod(batches[:-1]), math.prod(batches[-1:])
    a, b = (
        builder.reshape(x.broadcast((*batches, *x.shape[-2:])), (*two, *x.shape[-2:]))
        for x in (a, b)
    )
    builder.multiply(out.reshape((*a.shape[:3], b.shape[3])), a, b)
    return out
