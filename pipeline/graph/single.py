"""Makes a model out of one node."""

from stageline.pipeline.graph.graph import reads, writes
from stageline.pipeline.graph.ir import ir


def isolate(model: ir.Model, node: ir.Node) -> ir.Model:
    """Its inputs are `reads(node)`, still without types, and its outputs `writes(node)`.

    They are named by position, so nodes that are alike give the same model.
    """
    opsets = {"": 17} | model.opset_imports
    view = ir.GraphView(reads(node), writes(node), nodes=[node], opset_imports=opsets, name="node")
    graph = view.clone()
    graph[0].name = ""
    graph[0].metadata_props.clear()
    for prefix, values in ("@x", graph.inputs), ("@y", graph.outputs):
        for i, value in enumerate(values):
            value.name = f"{prefix}{i}"
            value.type = value.shape = value.const_value = None
    functions = list(model.functions.values())
    return ir.Model(graph, ir_version=max(model.ir_version, 4), functions=functions)
