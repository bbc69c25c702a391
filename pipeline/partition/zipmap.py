"""Has a classifier give its probabilities as a tensor, in place of a list of maps.

Exports from scikit-learn, LightGBM and CatBoost end in a ZipMap, which only pairs each column of
that tensor with its class.
"""

import onnx


def unzip(graph: onnx.GraphProto) -> bool:
    """Turn each ZipMap that only outputs read into an Identity, and say whether there was one."""
    found = False
    for node in graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and _only_leaves(graph, node):
            node.domain, node.op_type, found = "", "Identity", True
            node.ClearField("attribute")
    if found:
        for value in [*graph.output, *graph.value_info]:
            if has_map(value.type):
                value.ClearField("type")
    return found


def has_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return has_map(getattr(kind, which).elem_type)
    return bool(which == "map_type")


def _only_leaves(graph: onnx.GraphProto, node: onnx.NodeProto) -> bool:
    readers = (each for each in graph.node if set(each.input) & set(node.output))
    return all(each.op_type == "Identity" and _only_leaves(graph, each) for each in readers)
