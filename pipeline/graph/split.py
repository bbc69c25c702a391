"""Cuts parts out of a graph, and saves them as the models that stages load."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from stageline.pipeline.core.plan import Part, TensorSpec, UserOperator
from stageline.pipeline.graph.annotations import declarations
from stageline.pipeline.graph.extract import all_reads, extract
from stageline.pipeline.graph.graph import Graph, find_operator, name_of, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.weights import SMALL_BYTES


def cut_out(
    graph: Graph, nodes: Sequence[ir.Node], specs: Mapping[ir.Value, TensorSpec]
) -> ir.Model:
    """A model of `nodes` that writes whatever the other nodes and the caller read of theirs.

    A tensor has the same name in every model that it is in.
    """
    own = set(nodes)
    wanted = {value for _, value in graph.outputs}
    wanted.update(all_reads(node for node in graph.nodes if node not in own))
    outputs = [value for node in nodes for value in writes(node) if value in wanted]
    return extract(graph, nodes, outputs, declared=declarations(graph, nodes, specs))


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
