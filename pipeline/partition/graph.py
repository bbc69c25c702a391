"""A model as the partitioner sees it: nodes in running order, and the tensors between them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from stageline.proto.errors import ConfigError

_RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@dataclass(frozen=True)
class Graph:
    """Each of `nodes` goes to exactly one stage.

    Nodes that compute only from weights are not among them: they are copied into every stage
    that reads them, so that their values need not travel with each request.
    """

    model: ir.Model
    nodes: tuple[ir.Node, ...]
    constants: frozenset[ir.Node]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[tuple[str, ir.Value], ...]  # each is written by one of `nodes`

    def is_constant(self, value: ir.Value) -> bool:
        return value.is_initializer() or value.producer() in self.constants


def analyse(model: ir.Model) -> Graph:
    """Take the model over: sort it, drop its annotations and give every output a node."""
    graph = model.graph
    try:
        graph.sort()
    except ValueError as error:
        raise ConfigError("its graph has a cycle; export it again") from error
    live = needed_for(graph.outputs)
    for value in [*graph.outputs, *(value for node in live for value in reads(node))]:
        if not (value.producer() or value.is_initializer() or value.is_graph_input()):
            raise ConfigError(f"nothing in it writes the tensor {value.name!r}; export it again")

    constants: set[ir.Node] = set()
    nodes: list[ir.Node] = []
    for node in filter(live.__contains__, graph):
        fixed = all(v.is_initializer() or v.producer() in constants for v in reads(node))
        if fixed and not _is_random(node, model):
            constants.add(node)
        else:
            nodes.append(node)

    outputs: list[tuple[str, ir.Value]] = []
    for value in graph.outputs:
        name = name_of(value)
        if value.producer() is None or value.producer() in constants:
            copy = ir.node("Identity", [value], outputs=[ir.Value(name=f"{name}@{len(outputs)}")])
            graph.append(copy)
            nodes.append(copy)
            value = copy.outputs[0]
        outputs.append((name, value))

    # Exporters leave stale shapes behind. Types are found again from the inputs alone.
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
            if node.graph is graph:
                value.type = None

    inputs = tuple(value for value in graph.inputs if not value.is_initializer())
    return Graph(model, tuple(nodes), frozenset(constants), inputs, tuple(outputs))


def name_of(value: ir.Value) -> str:
    assert value.name, "an omitted input or output is not a tensor"
    return value.name


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and whatever its bodies read from the graph around it."""
    found = dict.fromkeys(value for value in node.inputs if value is not None)
    for body in _bodies(node):
        used = [*body.outputs, *(value for inner in body for value in reads(inner))]
        found |= dict.fromkeys(value for value in used if _home(value) is not body)
    return list(found)


def writes(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def needed_for(values: Iterable[ir.Value]) -> set[ir.Node]:
    """Every node that has to run to compute `values`."""
    needed: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in needed:
            needed.add(node)
            pending += reads(node)
    return needed


def _home(value: ir.Value) -> object:
    producer = value.producer()
    return value.graph if producer is None else producer.graph


def _bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


def _is_random(node: ir.Node, model: ir.Model) -> bool:
    inner = [*model.functions.get(node.op_identifier(), ()), *(n for b in _bodies(node) for n in b)]
    return node.op_type in _RANDOM or any(_is_random(each, model) for each in inner)
