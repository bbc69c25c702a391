"""The operators that ONNX Runtime can run without writing all of their output, and when it does.

What they skip keeps the values of an earlier request, in the session's arena or in the slot. Each
rule here adds a check that fails the run instead. The list comes from running every operator on
empty, ill-fitting and odd inputs in poisoned memory, as `tests/pipeline/graph/poison.py` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from stageline.pipeline.core.plan import Dimension

if TYPE_CHECKING:  # a worker imports ONNX only for a model that names one of these operators
    from onnx import NodeProto as Node

    from stageline.pipeline.graph.guards.nodes import Guard


def _concat(node: Node, guard: Guard) -> None:
    """An empty input is never compared with the others, but its length on the axis is counted."""
    parts = node.input[2::3] if node.op_type == "QLinearConcat" else node.input[:]
    others = {_other_sizes(guard.shapes.get(part), _attribute(node, "axis")) for part in parts}
    if None in others or len(others) > 1:
        _require_filled(guard, node.output[0], [guard.size(part) for part in parts], parts)


def _concat_from_sequence(node: Node, guard: Guard) -> None:
    _require_filled(guard, node.output[0], [guard.total_size(node.input[0])], node.input[:])


def _attention(node: Node, guard: Guard) -> None:
    """Past values are compared with the queries' width, but are read at that of the new values."""
    parts, present = node.input[2:8:5], node.output[2:]
    shares_buffer = any(node.input[8:])
    if len(parts) == 2 and all(parts) and present and present[0] and not shares_buffer:
        _require_filled(guard, present[0], [guard.size(part) for part in parts], parts)


def _quantized_product(weights: int, node: Node, guard: Guard) -> None:
    """A sum of no terms is skipped, where the float kernels write zero."""
    factor = node.input[weights]
    if _may_be_empty(guard.shapes.get(factor)):
        skipped = guard.add("Mul", _is_empty(guard, factor), guard.size(node.output[0]))
        guard.require_zero(skipped, f"cannot multiply by {factor!r}, which is empty")


def _recurrence(steps: int, node: Node, guard: Guard) -> None:
    """Without a step the final state is skipped, and without rows the process aborts."""
    sequence = node.input[steps]
    if _may_be_empty(guard.shapes.get(sequence)):
        guard.require_zero(_is_empty(guard, sequence), f"cannot run on the empty {sequence!r}")


def _scan(node: Node, guard: Guard) -> None:
    """Only Scan-8, which has one more input for the lengths, accepts a sequence of no steps."""
    (body,) = (attribute.g for attribute in node.attribute if attribute.name == "body")
    if len(node.input) > len(body.input):
        _recurrence(-1, node, guard)


def _rotary_embedding(node: Node, guard: Guard) -> None:
    """Values are rotated in pairs, so the last one of an odd head is skipped."""
    x, heads = node.input[0], _attribute(node, "num_heads") or 1
    known = guard.shapes.get(x) or [None]
    pair_by_rank = [2, 2, 2, 2 * heads, 2]  # at rank 3, the last axis holds all the heads
    is_even = isinstance(known[-1], int) and known[-1] % (2 * heads if len(known) == 3 else 2) == 0
    if not is_even and not _attribute(node, "rotary_embedding_dim"):
        shape = guard.add("Shape", x)
        pair = guard.add("Gather", pair_by_rank, guard.add("Size", shape))
        odd = guard.add("Mod", guard.add("Gather", shape, -1), pair)
        guard.require_zero(odd, f"cannot rotate {x!r}, whose heads have an odd size")


RULES: dict[str, Callable[[Node, Guard], None]] = {
    "Concat": _concat,
    "QLinearConcat": _concat,
    "ConcatFromSequence": _concat_from_sequence,
    "MultiHeadAttention": _attention,
    "ConvInteger": partial(_quantized_product, 1),
    "DynamicQuantizeMatMul": partial(_quantized_product, 1),
    "MatMulInteger": partial(_quantized_product, 1),
    "MatMulIntegerToFloat": partial(_quantized_product, 1),
    "QGemm": partial(_quantized_product, 3),
    "QLinearConv": partial(_quantized_product, 3),
    "QLinearMatMul": partial(_quantized_product, 3),
    "DynamicQuantizeLSTM": partial(_recurrence, 0),
    "GRU": partial(_recurrence, 0),
    "LSTM": partial(_recurrence, 0),
    "QAttention": partial(_recurrence, 0),
    "Scan": _scan,
    "RotaryEmbedding": _rotary_embedding,
}

# ONNX Runtime fuses this operator and a float product into one of the quantized products.
FUSES_INTO_HAZARD = "DequantizeLinear"


def _require_filled(guard: Guard, output: str, sizes: Sequence[str], parts: Sequence[str]) -> None:
    unwritten = guard.size(output)
    for size in sizes:
        unwritten = guard.add("Sub", unwritten, size)
    names = ", ".join(map(repr, parts[:4])) + " and more" * (len(parts) > 4)
    rule = "even an empty tensor must have the others' sizes on every axis but the joined one"
    guard.require_zero(unwritten, f"cannot join {names}, whose shapes do not fit; {rule}")


def _other_sizes(shape: Sequence[Dimension] | None, axis: int) -> tuple[Dimension, ...] | None:
    if not shape:
        return None
    others = tuple(size for i, size in enumerate(shape) if i != axis % len(shape))
    return None if None in others else others


def _may_be_empty(shape: Sequence[Dimension] | None) -> bool:
    return shape is None or not all(isinstance(size, int) and size for size in shape)


def _is_empty(guard: Guard, tensor: str) -> str:
    return guard.add("Cast", guard.add("Equal", guard.size(tensor), 0), to=7)  # int64


def _attribute(node: Node, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)
