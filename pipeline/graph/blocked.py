"""Gives weights that are quantized in blocks the one form in which a GPU keeps them small.

That is ONNX Runtime's: rows of bytes, with unsigned codes. A DequantizeLinear of weights would
otherwise be folded into float32, and NumPy has no arrays of 4 bits.
"""

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.graph.graph import name_of
from stageline.pipeline.graph.ir import ir

BLOCK_SIZES = [1 << power for power in range(4, 10)]

_MICROSOFT = "com.microsoft"
_NIBBLES = ir.DataType.INT4, ir.DataType.UINT4
_CODES = *_NIBBLES, ir.DataType.INT8, ir.DataType.UINT8


def pack_weights(graph: ir.Graph) -> None:
    """This changes the graph. Its nodes keep their names."""
    for node in list(graph):
        if node.op_identifier() == ("", "MatMul", ""):
            _pack_product(graph, node)
        elif node.op_identifier() == (_MICROSOFT, "GatherBlockQuantized", ""):
            _pack_table(graph, node)
    for node in graph:
        if node.op_identifier() == ("", "DequantizeLinear", "") and _is_read(node.outputs[0]):
            _widen_nibbles(graph, node)


def _pack_product(graph: ir.Graph, product: ir.Node) -> None:
    node = product.inputs[1].producer() if product.inputs[1] else None
    if node is None or node.op_identifier() != ("", "DequantizeLinear", ""):
        return
    block, axis = node.attributes.get_int("block_size", 0), node.attributes.get_int("axis", 1)
    weights = _weights(*node.inputs)
    if not weights or block not in BLOCK_SIZES or axis not in (0, -2):
        return
    codes, scales, *zeros = weights
    if codes.dtype not in _CODES or len(codes.shape) != 2 or "output_dtype" in node.attributes:
        return
    (depth, columns), bits = codes.shape.numpy(), codes.dtype.bitwidth
    if scales.shape != (blocks := -(-depth // block), columns):
        return
    padded = np.pad(_unsigned(codes).T, [(0, 0), (0, blocks * block - depth)])
    arrays = [_pack(padded, bits).reshape(columns, blocks, -1), scales.numpy().T]
    arrays += (_pack(each.T, bits) for each in _zeros(codes, scales, zeros))
    product.domain, product.op_type = _MICROSOFT, "MatMulNBits"
    for name, value in {"K": depth, "N": columns, "bits": bits, "block_size": block}.items():
        product.attributes[name] = ir.AttrInt64(name, value)
    graph.opset_imports.setdefault(_MICROSOFT, 1)
    _set_weights(graph, product, dict(enumerate(arrays, 1)))


def _pack_table(graph: ir.Graph, node: ir.Node) -> None:
    weights = _weights(node.inputs[0], *node.inputs[2:])
    axes = node.attributes.get_int("gather_axis", 0), node.attributes.get_int("quantize_axis", 1)
    if not weights or axes[0] not in (0, -2) or axes[1] not in (1, -1):
        return
    codes, scales, *zeros = weights
    if codes.dtype in _NIBBLES and len(codes.shape) == 2 and codes.shape.numpy()[1] % 2 == 0:
        arrays = [_unsigned(codes), *_zeros(codes, scales, zeros)]
        _set_weights(
            graph, node, {i: _pack(each, 4) for i, each in zip((0, 3), arrays, strict=False)}
        )
        for name, value in {"bits": 4, "gather_axis": 0, "quantize_axis": 1}.items():
            node.attributes[name] = ir.AttrInt64(name, value)


def _widen_nibbles(graph: ir.Graph, node: ir.Node) -> None:
    weights = _weights(node.inputs[0], *node.inputs[2:])
    if weights and weights[0].dtype in _NIBBLES:
        arrays = (each.numpy().astype(np.int8) for each in weights)
        _set_weights(graph, node, dict(zip((0, 2), arrays, strict=False)))


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _weights(*values: ir.Value | None) -> list[ir.TensorProtocol]:
    """The values of those that are given, if all are weights."""
    tensors = [ir.convenience.get_const_tensor(value) for value in values if value is not None]
    return [] if None in tensors else [each for each in tensors if each is not None]


def _unsigned(codes: ir.TensorProtocol) -> Array:
    middle = 1 << codes.dtype.bitwidth - 1 if codes.dtype.is_signed() else 0
    return (codes.numpy().astype(np.int16) + middle).astype(np.uint8)


def _zeros(
    codes: ir.TensorProtocol, scales: ir.TensorProtocol, given: list[ir.TensorProtocol]
) -> list[Array]:
    """A zero point that is left out is 0 here, and in the packed form the middle of the range."""
    if given or codes.dtype.is_signed():
        return [*map(_unsigned, given)]
    return [np.zeros(scales.shape.numpy(), np.uint8)]


def _pack(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes
    even = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    packed: Array = even[:, ::2] | even[:, 1::2] << 4
    return packed


def _set_weights(graph: ir.Graph, node: ir.Node, arrays: dict[int, Array]) -> None:
    """Make new weights of the arrays, as the node's inputs at their positions."""
    node.resize_inputs(max(len(node.inputs), max(arrays) + 1))
    for position, array in arrays.items():
        tensor = ir.tensor(
            np.asarray(array, order="C"), name=f"{name_of(node.outputs[0])}@{position}"
        )
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        graph.register_initializer(value)
        node.replace_input_with(position, value)
