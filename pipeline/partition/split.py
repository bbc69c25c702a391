"""Makes models out of parts of a graph. They share the original's weights until they are saved."""

from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from stageline.pipeline.partition.graph import (
    Graph,
    find_operator,
    name_of,
    needed_for,
    reads,
    writes,
)
from stageline.pipeline.partition.weights import SMALL_BYTES
from stageline.pipeline.plan import Part, TensorSpec, UserOperator
from stageline.proto.arrays import CODES


def cut_out(
    graph: Graph, nodes: Sequence[ir.Node], specs: Mapping[ir.Value, TensorSpec]
) -> ir.Model:
    """A model of `nodes` that writes whatever the other nodes and the caller read of theirs.

    A tensor has the same name in every model that it is in.
    """
    own = set(nodes)
    wanted = {value for _, value in graph.outputs}
    wanted.update(_all_reads(node for node in graph.nodes if node not in own))
    model = extract(graph, nodes, [v for node in nodes for v in writes(node) if v in wanted])
    for original, copy in zip(_inputs(graph, nodes), model.graph.inputs, strict=True):
        if original.producer():
            _declare(copy, specs[original])
    return model


def extract(
    graph: Graph,
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    as_inputs: Container[ir.Value] = (),
) -> ir.Model:
    """A model of `nodes` and the constants they read. Weights in `as_inputs` become inputs."""
    main = graph.model.graph
    own = {*nodes, *needed_for(filter(graph.is_constant, [*_all_reads(nodes), *outputs]))}
    ordered = [node for node in main if node in own]
    weights = [value for value in _all_reads(ordered) if value.is_initializer()]
    part = ir.GraphView(
        [*_inputs(graph, nodes), *(weight for weight in weights if weight in as_inputs)],
        outputs,
        nodes=ordered,
        initializers=[weight for weight in weights if weight not in as_inputs],
        opset_imports=main.opset_imports,
        name="stage",
    ).clone()
    # ONNX Runtime refuses a model in which two nodes share a name.
    taken: set[str | None] = set()
    for node in part:
        node.name = None if node.name in taken else node.name
        taken.add(node.name)
    # Before IR version 4, weights had to be listed as inputs.
    version = max(graph.model.ir_version, 4)
    return ir.Model(part, ir_version=version, functions=list(graph.model.functions.values()))


def save(model: ir.Model, path: Path) -> None:
    """Weights go into a file beside the model, which spares them protobuf's limit of 2 GB."""
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=SMALL_BYTES)


def save_part(graph: Graph, model: ir.Model, path: Path) -> Part:
    save(model, path)
    inputs = [*map(name_of, model.graph.inputs)]
    shapes = {value.name for value in graph.shapes}
    return Part(
        path=str(path),
        inputs=inputs,
        outputs=[*map(name_of, model.graph.outputs)],
        nodes=len(model.graph),
        shapes=tuple(name for name in inputs if name in shapes),
        ops=used_operators(graph, model.graph),
    )


def used_operators(graph: Graph, nodes: Iterable[ir.Node]) -> tuple[UserOperator, ...]:
    return tuple(dict.fromkeys(filter(None, (find_operator(node, graph.ops) for node in nodes))))


def _all_reads(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in reads(node)))


def _inputs(graph: Graph, nodes: Sequence[ir.Node]) -> list[ir.Value]:
    own = set(nodes)
    return [v for v in _all_reads(nodes) if v.producer() not in own and not graph.is_constant(v)]


def _declare(value: ir.Value, spec: TensorSpec) -> None:
    """Declare the type and rank only: a size that was inferred wrongly would refuse good data."""
    value.dtype = ir.DataType(CODES[spec.dtype])
    value.shape = None if spec.shape is None else ir.Shape([None] * len(spec.shape))
