"""ONNX's Attention and ONNX Runtime's MultiHeadAttention, as the steps that become one kernel."""

import numpy as np

from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.normalization import softmax
from stageline.pipeline.kernels.operators.operator import Call, along, operator
from stageline.pipeline.kernels.operators.products import product
from stageline.pipeline.kernels.operators.rotary import split_heads
from stageline.pipeline.kernels.steps import Operand
from stageline.pipeline.kernels.tensor import BOOL, FLOAT, INT, Tensor

_PRECISIONS = None, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# A query at `past + query` sees the keys from `left` before it to `right` after it.
_VISIBLE = """key < end && (left < 0 || past + query - key <= left)
    && (right < 0 || key - past - query <= right) ? x : -INFINITY"""
_ZERO_IF_MASKED = "y <= -3.4028234e38f ? 0.0f : x"  # masks hide a key with the lowest float too


@operator(
    "Attention",
    limits={
        "with a softmax in float64": lambda c: c.attribute("softmax_precision") not in _PRECISIONS
    },
)
def attention(builder: Builder, call: Call) -> list[Tensor]:
    q = split_heads(builder, call.tensor(0), call.attribute("q_num_heads", 0))
    new = [split_heads(builder, call.tensor(i), call.attribute("kv_num_heads", 0)) for i in (1, 2)]
    keys, values = (_after_past(builder, call, i, x) for i, x in zip((4, 5), new, strict=True))
    raw = _score(builder, call, q, keys)
    capped = scores = raw
    if (cap := call.attribute("softcap", 0.0)) > 0:
        capped = scores = builder.map("y * tanh(x / y)", FLOAT, x=raw, y=cap)
    if bias := _bias(builder, call, raw.shape, past=keys.shape[2] - new[0].shape[2]):
        scores = builder.map("x + y", Tensor.empty(FLOAT, raw.shape), x=capped, y=bias)
    shares = softmax(builder, scores, [3])
    out = _multiply(builder, shares, values)
    if bias:  # a query that may see no key gets zeros
        top = builder.reduce("y > x || y != y ? y : x", -np.float32("inf"), bias, [3])
        out = builder.map(_ZERO_IF_MASKED, FLOAT, x=out, y=top)
        if call.gives(3):
            shares = builder.map(_ZERO_IF_MASKED, FLOAT, x=shares, y=top)
    shown = (raw, capped, scores, shares)[call.attribute("qk_matmul_output_mode", 0)]
    return [out if call.tensor(0).rank == 4 else _join_heads(builder, out), keys, values, shown]


def _bias(builder: Builder, call: Call, shape: tuple[int, ...], past: int) -> Tensor | None:
    """What is added to the scores, with no more rows than differ."""
    rows, _, count, total = shape
    bias = None
    if call.has(3):
        mask = call.tensor(3)
        if not 0 < mask.rank <= 4 or mask.shape[-1] > total:
            raise ValueError(f"a mask of {list(mask.shape)} does not fit scores of {list(shape)}")
        mask = mask.broadcast((*[1] * (4 - mask.rank), *mask.shape))
        bias, given = Tensor.empty(FLOAT, (*mask.shape[:3], total)), mask.shape[3]
        formula = "x ? 0.0f : -INFINITY" if mask.dtype == BOOL else "x"
        builder.map(formula, bias.select(3, range(given)), x=mask)
        builder.map("x", bias.select(3, range(given, total)), x=-np.float32("inf"))
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if call.attribute("is_causal") else right
    if max(left, right) < 0 and not call.has(6):
        return bias
    end: Operand = np.int64(total)
    before: Operand = np.int64(past)
    if call.has(6):
        end = along(0, 4, call.tensor(6), rows)
        before = builder.map("x - y", end.dtype, x=end, y=np.int64(count))
    query, key = _positions(count, total)
    sides = {"left": np.int64(left), "right": np.int64(right)}
    return builder.map(
        _VISIBLE, FLOAT, x=bias or 0.0, query=query, key=key, past=before, end=end, **sides
    )


@operator(
    "com.microsoft.MultiHeadAttention",
    limits={
        "with packed inputs, a shared buffer or the scores as an output": lambda context: (
            not context.has(2) or any(context.node.inputs[8:]) or context.gives(3)
        )
    },
)
def multi_head_attention(builder: Builder, call: Call) -> list[Tensor]:
    """Keys and values that come as heads have had their bias already."""
    given = [call.tensor(position) for position in range(3)]
    if call.has(3):
        widths = [x.shape[-1] if x.rank != 4 else x.shape[1] * x.shape[3] for x in given if x.rank]
        bias = along(0, 1, call.tensor(3), sum(widths))
        for i, x in ((i, x) for i, x in enumerate(given) if x.rank == 3):
            own = bias.select(0, range(sum(widths[:i]), sum(widths[: i + 1])))
            given[i] = builder.map("x + y", FLOAT, x=x, y=own)
    q, *new = (split_heads(builder, x, call.attribute("num_heads")) for x in given)
    keys, values = (_after_past(builder, call, i, x) for i, x in zip((6, 7), new, strict=True))
    scores = _score(builder, call, q, keys)
    rows, _, count, total = shape = scores.shape
    query, key = _positions(count, total)
    if call.has(5):
        scores = builder.map("x + y", FLOAT, x=scores, y=call.tensor(5).broadcast(shape))
    if call.has(4):
        mask, hidden = call.tensor(4), call.attribute("mask_filter_value", -10000.0)
        if mask.shape in [(rows,), (3 * rows + 2,)]:
            end = along(0, 4, mask.select(0, range(rows)), rows)
            scores = builder.map(
                "key < end ? x : x + y", FLOAT, x=scores, key=key, end=end, y=hidden
            )
        elif mask.shape in [(rows, total), (rows, count, total)]:
            mask = (mask.unsqueeze(1) if mask.rank == 2 else mask).unsqueeze(1)
            scores = builder.map("seen > 0 ? x : x + y", FLOAT, x=scores, seen=mask, y=hidden)
        else:
            raise ValueError(f"a mask of {list(mask.shape)} does not fit scores of {list(shape)}")
    if call.attribute("unidirectional") and count > 1:
        causal = "key > past + query && query < last ? -INFINITY : x"  # the last one sees all
        ends = {"past": np.int32(total - new[0].shape[2]), "last": np.int32(count - 1)}
        scores = builder.map(causal, FLOAT, x=scores, key=key, query=query, **ends)
    return [
        _join_heads(builder, _multiply(builder, softmax(builder, scores, [3]), values)),
        keys,
        values,
    ]


def _after_past(builder: Builder, call: Call, position: int, new: Tensor) -> Tensor:
    if not call.has(position):
        return new
    past, (rows, heads, count, size) = call.tensor(position), new.shape
    if past.rank != 4 or past.shape != (rows, heads, past.shape[2], size):
        raise ValueError(f"a past of {list(past.shape)} does not fit heads of {list(new.shape)}")
    out = Tensor.empty(FLOAT, (rows, heads, past.shape[2] + count, size))
    builder.map("x", out.select(2, range(past.shape[2])), x=past)
    builder.map("x", out.select(2, range(past.shape[2], out.shape[2])), x=new)
    return out


def _score(builder: Builder, call: Call, q: Tensor, keys: Tensor) -> Tensor:
    scores = _multiply(builder, q, keys.permute((0, 1, 3, 2)))
    scale = call.attribute("scale") or max(q.shape[3], 1) ** -0.5
    return builder.map("x * y", FLOAT, x=scores, y=scale)


def _multiply(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    """The heads of `a` that share one of `b` are one matrix, so that it is read once for all."""
    (rows, heads, count, depth), shared = a.shape, b.shape[1]
    if b.shape[0] != rows or not shared or heads % shared:
        raise ValueError(f"heads of {list(a.shape)} do not fit those of {list(b.shape)}")
    grouped = builder.reshape(a, (rows, shared, heads // shared * count, depth))
    return product(builder, grouped, b).reshape((rows, heads, count, b.shape[3]))


def _positions(count: int, total: int) -> tuple[Tensor, Tensor]:
    """The positions of the queries and of the keys, shaped to broadcast over the scores."""
    query, key = (Tensor.constant(np.arange(size, dtype=INT)) for size in (count, total))
    return query.reshape((1, 1, count, 1)), key


def _join_heads(builder: Builder, x: Tensor) -> Tensor:
    rows, heads, count, size = x.shape
    return builder.reshape(x.permute((0, 2, 1, 3)), (rows, count, heads * size))
