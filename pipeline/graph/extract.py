"""Makes a model of some of a graph's nodes. It shares the original's weights until it is saved."""

from collections.abc import Container, Iterable, Sequence

from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.graph.graph import Graph, declare, needed_for, reads
from stageline.pipeline.graph.ir import ir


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
        [*inputs_of(graph, nodes), *(weight for weight in weights if weight in as_inputs)],
        outputs,
        nodes=ordered,
        initializers=[weight for weight in weights if weight not in as_inputs],
        opset_imports=main.opset_imports,
        name="stage",
    ).clone()
    values = {v.name: v for v in [*part.inputs, *(v for node in part for v in node.outputs)]}
    for spec in declared:
        declare(values[spec.name], spec)
    # ONNX Runtime refuses a model in which two nodes share a name.
    taken: set[str | None] = set()
    for node in part:
        node.name = None if node.name in taken else node.name
        taken.add(node.name)
    # Before IR version 4, weights had to be listed as inputs.
    version = max(graph.model.ir_version, 4)
    return ir.Model(part, ir_version=version, functions=list(graph.model.functions.values()))


def all_reads(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in reads(node)))


def inputs_of(graph: Graph, nodes: Sequence[ir.Node]) -> list[ir.Value]:
    own = set(nodes)
    return [v for v in all_reads(nodes) if v.producer() not in own and not graph.is_constant(v)]
