"""Makes a model of some of a graph's nodes. It shares the original's weights until it is saved."""

from collections.abc import Container, Iterable, Sequence

from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.graph.graph import (
    Graph,
    all_reads,
    all_writes,
    declare,
    needed_for,
    reads,
    writes,
)
from stageline.pipeline.graph.ir import OPSET, ir


def extract(
    graph: Graph,
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    as_inputs: Container[ir.Value] = (),
    declared: Iterable[TensorSpec] = (),
) -> ir.Model:
    """A model of `nodes` and the constants they read. Weights in `as_inputs` become inputs.

    `declared` annotates its tensors, and has to cover those that other nodes write.
    """
    main = graph.model.graph
    own = {*nodes, *needed_for(filter(graph.is_constant, [*all_reads(nodes), *outputs]))}
    ordered = [node for node in main if node in own]
    weights = [value for value in all_reads(ordered) if value.is_initializer()]
    part = ir.GraphView(
        [*graph.inputs_of(nodes), *(weight for weight in weights if weight in as_inputs)],
        outputs,
        nodes=ordered,
        initializers=[weight for weight in weights if weight not in as_inputs],
        opset_imports=main.opset_imports,
        name="stage",
    ).clone()
    values = {v.name: v for v in [*part.inputs, *all_writes(part)]}
    for spec in declared:
        declare(values[spec.name], spec)
    # ONNX Runtime refuses a model in which two nodes share a name.
    taken: set[str | None] = set()
    for node in part:
        node.name = None if node.name in taken else node.name
        taken.add(node.name)
    return _model_like(graph.model, part)


def isolate(model: ir.Model, node: ir.Node) -> ir.Model:
    """A model of one node. Its inputs are `reads(node)`, without types, and its outputs `writes`.

    They are named by position, so nodes that are alike give the same model.
    """
    opsets = {"": OPSET} | model.opset_imports
    view = ir.GraphView(reads(node), writes(node), nodes=[node], opset_imports=opsets, name="node")
    graph = view.clone()
    graph[0].name = ""
    graph[0].metadata_props.clear()
    for prefix, values in ("@x", graph.inputs), ("@y", graph.outputs):
        for i, value in enumerate(values):
            value.name = f"{prefix}{i}"
            value.type = value.shape = value.const_value = None
    return _model_like(model, graph)


def _model_like(model: ir.Model, graph: ir.Graph) -> ir.Model:
    version = max(model.ir_version, 4)  # before that, weights had to be listed as inputs
    return ir.Model(graph, ir_version=version, functions=list(model.functions.values()))
