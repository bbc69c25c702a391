"""The operators that ONNX Runtime's transformer optimizer fuses an encoder into.

SkipLayerNormalization is in `normalization.py`.
"""

import math
from itertools import accumulate, pairwise

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.arithmetic import GELU
from stageline.pipeline.kernels.operators.indexing import look_up, within
from stageline.pipeline.kernels.operators.normalization import (
    affine,
    epsilon_of,
    softmax,
    standardize,
)
from stageline.pipeline.kernels.operators.operator import Call, along, axis_of, operator
from stageline.pipeline.kernels.operators.products import product
from stageline.pipeline.kernels.operators.reductions import total
from stageline.pipeline.kernels.tensor import FLOAT, INT, Tensor


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(builder: Builder, call: Call) -> Tensor:
    x = _add_bias(builder, call, call.tensor(0), 1)
    return builder.map(GELU["tanh" if call.node.op_type == "FastGelu" else "none"], FLOAT, x=x)


@operator("com.microsoft.QuickGelu")
def quick_gelu(builder: Builder, call: Call) -> Tensor:
    alpha = call.attribute("alpha", 1.702)
    return builder.map("x / (1.0f + exp(-alpha * x))", FLOAT, x=call.tensor(0), alpha=alpha)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(builder: Builder, call: Call) -> list[Tensor]:
    """The result, the number of tokens in each row's mask, and the sum that was normalized."""
    ids, words, positions = call.tensor(0), call.tensor(2), call.tensor(3)
    if (ids.rank, words.rank, positions.rank) != (2, 2, 2):
        raise ValueError(f"the ids of {list(ids.shape)} and their tables are not all matrices")
    batch, length = ids.shape
    if not call.has(8) and length > positions.shape[0]:
        raise ValueError(f"it has positions for {positions.shape[0]} tokens, and not {length}")
    x = look_up(builder, call, words, ids)
    terms = [
        look_up(builder, call, positions, call.tensor(8))
        if call.has(8)
        else positions.select(0, range(length))
    ]
    if call.has(1) and call.has(4):
        terms.append(look_up(builder, call, call.tensor(4), call.tensor(1)))
    for term in terms:
        x = builder.map("x + y", FLOAT, x=x, y=term.broadcast(x.shape))
    out, *_ = standardize(builder, x, [2], epsilon_of(call))
    counts = Tensor.constant(np.zeros(batch, INT))
    if call.has(7):
        ones = builder.map("x == 1", INT, x=call.tensor(7).broadcast(ids.shape))
        counts = total(builder, ones, [1]).reshape([batch])
    return [affine(builder, out, call.tensor(5), call.tensor(6)), counts, x]


@operator(
    "com.microsoft.Attention",
    limits={
        "with a past or a present": lambda context: context.has(4) or context.gives(1),
        "with `do_rotary`": lambda context: context.attribute("do_rotary"),
    },
)
def attention(builder: Builder, call: Call) -> Tensor:
    """Self-attention with its projections. Its steps are those that become one kernel."""
    x, weights, heads = call.tensor(0), call.tensor(1), call.attribute("num_heads")
    if (x.rank, weights.rank) != (3, 2):
        raise ValueError(f"weights {list(weights.shape)} do not fit input {list(x.shape)}")
    (batch, length, _), columns = x.shape, weights.shape[1]
    widths = list(call.attribute("qkv_hidden_sizes", [columns // 3] * 3))
    if sum(widths) != columns or widths[0] != widths[1] or any(w < 1 or w % heads for w in widths):
        raise ValueError(f"{columns} columns do not make queries, keys and values of {heads} heads")
    projected = _add_bias(builder, call, product(builder, x, weights), 2)
    queries, keys, values = (
        projected.select(2, range(start, end))
        .reshape((batch, length, heads, (end - start) // heads))
        .permute((0, 2, 1, 3))
        for start, end in pairwise(accumulate(widths, initial=0))
    )

    offsets = _mask(builder, call, batch, length)
    if call.has(5):
        offsets = builder.map("x + y", FLOAT, x=offsets, y=call.tensor(5))
    scores = product(builder, queries, keys.permute((0, 1, 3, 2)))
    scale = call.attribute("scale") or 1 / math.sqrt(queries.shape[3])
    offsets = offsets.broadcast(scores.shape)
    scores = builder.map("x * scale + y", FLOAT, x=scores, scale=scale, y=offsets)
    if call.attribute("unidirectional"):
        key = Tensor.constant(np.arange(length, dtype=INT))
        causal = "key > query ? -INFINITY : x"
        scores = builder.map(causal, FLOAT, x=scores, key=key, query=key.unsqueeze(1))
    mixed = product(builder, softmax(builder, scores, [3]), values)
    return builder.reshape(mixed.permute((0, 2, 1, 3)), (batch, length, widths[2]))


def _mask(builder: Builder, call: Call, batch: int, length: int) -> Tensor:
    """What is added to the scores. A vector gives each row's end, and then perhaps its start."""
    if not call.has(3) or call.tensor(3).shape in [(1, 1), (batch, 1)]:
        return Tensor.constant(np.zeros((), FLOAT))
    mask, hidden = call.tensor(3), call.attribute("mask_filter_value", -10000.0)
    if mask.shape in [(batch, length), (batch, length, length)]:
        mask = mask.unsqueeze(1) if mask.rank == 2 else mask
        return builder.map("x > 0 ? 0.0f : y", FLOAT, x=mask.unsqueeze(1), y=hidden)
    if mask.shape not in [(batch,), (2 * batch,), (3 * batch + 2,)]:
        raise ValueError(f"a mask of {list(mask.shape)} does not fit {batch} rows of {length}")
    mask = mask.reshape((mask.size, 1, 1, 1))
    return builder.map(
        "start <= key && key < end ? 0.0f : y",
        FLOAT,
        start=mask.select(0, range(batch, 2 * batch)) if mask.size == 2 * batch else np.int32(0),
        end=within(builder, call, mask.select(0, range(batch)), range(2**31), "the end of a mask"),
        key=Tensor.constant(np.arange(length, dtype=INT)),
        y=hidden,
    )


def _add_bias(builder: Builder, call: Call, x: Tensor, position: int) -> Tensor:
    if not call.has(position):
        return x
    axis = axis_of(-1, x.rank)
    return builder.map(
        "x + y", FLOAT, x=x, y=along(axis, x.rank, call.tensor(position), x.shape[axis])
    )
