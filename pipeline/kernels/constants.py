"""What is done to the weights once, when a stage loads."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.graph.extract import extract
from stageline.pipeline.graph.graph import Graph, all_reads, name_of, needed_for, reads
from stageline.pipeline.graph.guards.session import open_guarded
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.types import is_large
from stageline.pipeline.kernels.tensor import FLOAT, Buffer, Tensor

_WIDENING = ir.DataType.FLOAT16, ir.DataType.FLOAT


def evaluate_constants(graph: Graph, nodes: Iterable[ir.Node]) -> dict[ir.Value, Tensor]:
    """The values of the constants that the nodes read."""
    values = [*filter(graph.is_constant, all_reads(nodes))]

    @cache  # so that a weight is one buffer, however it is reached
    def stored(value: ir.Value) -> Tensor | None:
        return _stored(value, stored)

    tensors = {value: tensor for value in values if (tensor := stored(value))}
    if computed := [value for value in values if value not in tensors]:
        tensors |= zip(computed, map(Tensor.constant, _fold(graph, computed)), strict=True)
    return tensors


def _stored(value: ir.Value, stored: Callable[[ir.Value], Tensor | None]) -> Tensor | None:
    """A weight. One that is reshaped, or cast from float16, stays in its file until the upload."""
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return Tensor.constant(tensor.numpy())
    if (node := value.producer()) is None:
        return None
    if node.op_identifier() == ("", "Reshape", "") and len(operands := reads(node)) == 2:
        weight, sizes = map(stored, operands)
        if weight and sizes and sizes.values().all():  # a 0 stands for one of its own sizes
            return weight.reshape(np.broadcast_to(0, weight.shape).reshape(sizes.values()).shape)
    if node.op_identifier() != ("", "Cast", ""):
        return None
    source = reads(node)[0].const_value
    if source is None or (source.dtype, node.attributes.get_int("to")) != _WIDENING:
        return None
    array = source.numpy()
    return Tensor.whole(Buffer(FLOAT, array.size, partial(array.astype, FLOAT)), array.shape)


def _fold(graph: Graph, values: Sequence[ir.Value]) -> list[Array]:
    large = {*filter(is_large, all_reads(needed_for(values)))}
    model = extract(graph, [], values, as_inputs=large)
    session = open_guarded(ir.to_proto(model).SerializeToString(), optimize=False)
    feeds = {name_of(weight): weight.const_value.numpy() for weight in large if weight.const_value}
    arrays: list[Array] = session.run(None, feeds)
    return arrays


def fold_batch_norms(nodes: Collection[ir.Node], constants: dict[ir.Value, Tensor]) -> None:
    """Have convolutions' weights take in the batch norms after them, which become identities.

    This changes the nodes, and adds the new weights to `constants`.
    """
    for norm in nodes:
        if norm.op_identifier() != ("", "BatchNormalization", ""):
            continue
        conv = reads(norm)[0].producer()
        if conv is None or conv not in nodes or not _can_fold(conv, norm, constants):
            continue
        weights, *bias = (constants[value] for value in conv.inputs[1:] if value)
        scale, shift, mean, variance = (constants[v].values() for v in norm.inputs[1:] if v)
        factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        shift = shift + factor * ((bias[0].values() if bias else 0) - mean)
        scaled = Buffer(weights.dtype, weights.size, partial(_scale, weights, factor))
        conv.resize_inputs(3)
        for i, tensor in (1, Tensor.whole(scaled, weights.shape)), (2, Tensor.constant(shift)):
            constants[value := ir.Value(name=f"folded{i}")] = tensor
            conv.replace_input_with(i, value)
        norm.op_type = "Identity"


def _can_fold(conv: ir.Node, norm: ir.Node, constants: dict[ir.Value, Tensor]) -> bool:
    between = conv.outputs[0]
    operands = [value for value in (*conv.inputs[1:], *norm.inputs[1:]) if value is not None]
    if conv.op_identifier() != ("", "Conv", "") or not all(v in constants for v in operands):
        return False
    weights, *vectors = (constants[value] for value in operands)
    alone = len(between.uses()) == 1 and not between.is_graph_output()
    return alone and all(vector.shape == weights.shape[:1] for vector in vectors)


def _scale(weights: Tensor, factor: Array) -> Array:
    return weights.values() * factor.reshape(-1, *[1] * (weights.rank - 1))
