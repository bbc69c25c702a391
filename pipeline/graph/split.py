"""Cuts parts out of a graph, and saves them as the models that stages load."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from stageline.pipeline.core.plan import Part, UserOperator
from stageline.pipeline.graph.annotations import declarations
from stageline.pipeline.graph.extract import extract
from stageline.pipeline.graph.graph import Graph, find_operator, name_of
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.types import Specs
from stageline.pipeline.graph.weights import SMALL_BYTES


def cut_out(graph: Graph, nodes: Sequence[ir.Node], specs: Specs) -> ir.Model:
    """A model of `nodes` that writes whatever the other nodes and the caller read of theirs.

    A tensor has the same name in every model that it is in.
    """
    declared = declarations(graph, nodes, specs)
    return extract(graph, nodes, graph.outputs_of(nodes), declared=declared)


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
    """Any library may define any node, so they all count."""
    found = filter(None, (find_operator(node, graph.ops) for node in nodes))
    return (*(each for each in graph.ops if each.is_library), *dict.fromkeys(found))
