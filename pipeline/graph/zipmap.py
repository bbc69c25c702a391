"""Has a classifier give its probabilities as a tensor, in place of a list of maps.

Exports from scikit-learn, LightGBM and CatBoost end in a ZipMap, which only pairs each column of
that tensor with its class.
"""

import onnx


def unzip(graph: onnx.GraphProto) -> bool:
    """Turn each ZipMap that no node reads into an Identity, and say whether there was one."""
    read = {name for node in graph.node for name in node.input}
    types: dict[str, onnx.TypeProto] = {}
    for node in graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and read.isdisjoint(node.output):
            classes = sum(len(labels.ints) + len(labels.strings) for labels in node.attribute)
            rows = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, classes])
            types |= dict.fromkeys(node.output, rows)
            node.domain, node.op_type = "", "Identity"
            node.ClearField("attribute")
    for value in [*graph.output, *graph.value_info]:
        if value.name in types:
            value.type.CopyFrom(types[value.name])
    for output in graph.output if types else ():
        # LightGBM's exporter declares one label, however many rows there are.
        if [size.dim_value for size in output.type.tensor_type.shape.dim] == [1]:
            output.type.tensor_type.shape.dim[0].Clear()
    return bool(types)


def has_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return has_map(getattr(kind, which).elem_type)
    return bool(which == "map_type")
