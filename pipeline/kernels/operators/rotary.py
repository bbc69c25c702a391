"""Rotary position embeddings: each pair of a head's numbers is turned by an angle from a table."""

import math

from stageline.pipeline.graph.graph import label
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import Call, operator
from stageline.pipeline.kernels.steps import Argument
from stageline.pipeline.kernels.tensor import FLOAT, Tensor

# `position` is that of token `s` in row `b`. One number stands for that of each row's first token.
GIVEN_POSITION = "counted ? (i64)((u64)positions(0) + s) : positions(b * S + s)"

_PLACE = """
const int start = first % size, head = first / size % heads, token = first / size / heads;
const int b = token / S, s = token % S, from = b * x_row + s * x_token + head * x_head;
"""
_CHECK = """
if (position < 0 || position >= known) { fault[0] = fault_code; position = 0; }
const int angles = (int)position * pairs;
"""


def turned(x: str, d: str, interleaved: bool) -> str:
    """C for number `d` of the head at `from` in `x`, with the tables' rows at `angles`."""
    own = f"min({d}, 2 * pairs - 1)"
    if interleaved:
        second, angle, other = f"{own} % 2", f"{own} / 2", f"({own} ^ 1)"
    else:
        second = f"({own} >= pairs)"
        angle, other = f"{own} - {second} * pairs", f"{own} + pairs - {second} * 2 * pairs"
    straight = f"{x}(from + {own}) * cosines(angles + {angle})"
    across = f"(2 * ({second}) - 1) * {x}(from + {other}) * sines(angles + {angle})"
    return f"({d} < 2 * pairs ? {straight} + {across} : {x}(from + {d}))"


def tables(builder: Builder, cosines: Tensor, sines: Tensor, size: int) -> dict[str, Argument]:
    """The arguments of `turned`, for heads of this size, and the count of `known` positions."""
    if cosines.shape != sines.shape or cosines.rank != 2 or not cosines.size:
        raise ValueError(f"its tables are {list(cosines.shape)} and {list(sines.shape)}")
    known, pairs = cosines.shape
    if 2 * pairs > size:
        raise ValueError(f"its tables turn {2 * pairs} numbers of a head that has {size}")
    arguments = {"cosines": builder.dense(cosines), "sines": builder.dense(sines)}
    return {**arguments, "known": known, "pairs": pairs}


def positions(builder: Builder, ids: Tensor, rows: int, count: int) -> dict[str, Argument]:
    """The arguments of GIVEN_POSITION."""
    counted = ids.size == 1 and ids.rank < 2
    if not counted and ids.shape != (rows, count):
        raise ValueError(f"its positions are {list(ids.shape)}, and not {[rows, count]}")
    return {"positions": builder.dense(ids), "counted": int(counted)}


def split_heads(builder: Builder, x: Tensor, heads: int) -> Tensor:
    """[batch, heads, tokens, size], from that or from [batch, tokens, heads * size]."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"{list(x.shape)} does not divide into {heads} heads")
    return builder.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).permute((0, 2, 1, 3))


@operator("RotaryEmbedding")
def standard(builder: Builder, call: Call) -> Tensor:
    x = split_heads(builder, call.tensor(0), call.attribute("num_heads", 0))
    cosines, sines = call.tensor(1), call.tensor(2)
    rows, _, count, _ = x.shape
    if call.has(3):
        return _rotate(builder, call, x, cosines, sines, call.tensor(3))
    if not cosines.shape == sines.shape == (rows, count, *cosines.shape[-1:]):
        raise ValueError(
            f"its tables are {list(cosines.shape)}, and not for {[rows, count]} tokens"
        )
    each = (builder.reshape(table, (rows * count, table.shape[2])) for table in (cosines, sines))
    return _rotate(builder, call, x, next(each), next(each), None)


@operator(
    "com.microsoft.RotaryEmbedding",
    limits={"with `is_packed_batching`": lambda context: context.attribute("is_packed_batching")},
)
def contributed(builder: Builder, call: Call) -> Tensor:
    x, ids, cosines, sines = call.tensors()
    heads = call.attribute("num_heads", 0)
    if not call.attribute("rotary_embedding_dim") and x.rank and cosines.size:
        heads = x.shape[-1] // (2 * cosines.shape[-1])
    x, pairs = split_heads(builder, x, heads), call.attribute("rotary_embedding_dim", 0) // 2
    if cosines.shape == sines.shape == (*cosines.shape[:1], x.shape[3] // 2) and pairs:
        # It takes tables for whole heads too, and reads them as if they had shorter rows.
        rows = cosines.shape[0], min(pairs, cosines.shape[1])
        flat = (builder.reshape(table, [table.size]) for table in (cosines, sines))
        cosines, sines = (each.select(0, range(math.prod(rows))).reshape(rows) for each in flat)
    return _rotate(builder, call, x, cosines, sines, ids)


def _rotate(
    builder: Builder, call: Call, x: Tensor, cosines: Tensor, sines: Tensor, ids: Tensor | None
) -> Tensor:
    """Without `ids`, the tables have a row for each token."""
    if not x.size:
        return call.tensor(0)
    rows, heads, count, size = x.shape
    x = x if x.strides[3] == 1 else builder.dense(x)
    arguments = tables(builder, cosines, sines, size)
    if (wanted := call.attribute("rotary_embedding_dim") or size) != 2 * cosines.shape[1]:
        raise ValueError(f"its tables turn {2 * cosines.shape[1]} numbers, and not {wanted}")
    prepare = f"{_PLACE}const int angles = token * pairs;"
    if ids:
        problem = f"a position is past the {cosines.shape[0]:,} of its table"
        arguments |= positions(builder, ids, rows, count)
        arguments |= builder.fault_code(f"{label(call.node)}: {problem}")
        prepare = f"{_PLACE}i64 position = {GIVEN_POSITION};{_CHECK}"
    out = Tensor.empty(FLOAT, (rows, count, heads, size))
    arguments |= {"x": x, "S": count, "heads": heads, "size": size}
    arguments |= dict(zip(["x_row", "x_head", "x_token"], x.strides, strict=False))
    value = turned("x", "(start + at)", call.attribute("interleaved"))
    builder.produce(out, size, prepare, value, **arguments)
    given = call.tensor(0)
    return out.permute((0, 2, 1, 3)) if given.rank == 4 else out.reshape(given.shape)
