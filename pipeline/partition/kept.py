"""The tensors that sequences keep in a stage, which a cut should leave in one piece."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from stageline.pipeline.core.state import Decoder
from stageline.pipeline.graph.graph import Graph, name_of, reads
from stageline.pipeline.graph.ir import ir


@dataclass(frozen=True)
class Kept:
    """An input, and the output that feeds it. It stays in a stage that has all of its `nodes`."""

    input: ir.Value
    output: ir.Value
    nodes: frozenset[ir.Node]
    size: float = 0  # bytes, for all sequences
    is_cache: bool = False  # a decoder's, which has to stay; other state can travel

    def is_parted_by(self, nodes: Container[ir.Node]) -> bool:
        return len({node in nodes for node in self.nodes}) > 1


def find_state(graph: Graph, pairs: Iterable[tuple[str, str]]) -> list[Kept]:
    """`pairs` has the names of inputs and outputs."""
    inputs, outputs = {name_of(value): value for value in graph.inputs}, dict(graph.outputs)
    users = _users(graph)
    values = [(inputs[source], outputs[result]) for source, result in pairs]
    return [Kept(a, b, frozenset(users[a] | users[b])) for a, b in values]


def find_cache(graph: Graph, decoder: Decoder, tokens: int) -> list[Kept]:
    """With room for `tokens` in all. Any stage may read the shape of a past."""
    pairs = find_state(graph, ((each.past, each.present) for each in decoder.cache))
    return [
        Kept(
            pair.input,
            pair.output,
            pair.nodes - {node for node in pair.input.consumers() if node.op_type == "Shape"},
            tensor.token_bytes * tokens,
            is_cache=True,
        )
        for pair, tensor in zip(pairs, decoder.cache, strict=True)
    ]


def held_by(kept: Iterable[Kept], nodes: Container[ir.Node | None]) -> float:
    """The bytes that a stage of these nodes keeps."""
    return sum(each.size for each in kept if each.output.producer() in nodes)


def _users(graph: Graph) -> Mapping[ir.Value, set[ir.Node]]:
    """The nodes that read or write each tensor."""
    users = defaultdict[ir.Value, set[ir.Node]](set)
    for node in graph.nodes:
        for value in *reads(node), *node.outputs:
            users[value].add(node)
    return users
