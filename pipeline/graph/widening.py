"""Has a float16 model compute in float32, and keep float16 for its inputs, outputs and weights.

ONNX Runtime's CPU kernels do that unasked, so a value between two nodes may pass 65,504 and the
result is still right. Stored as float16 at a cut or between two launches, it would be infinite.

    x:16 ─► Mul ─► a:16 ─► Sqrt ─► y:16
    x:16 ─► Cast ─► x@float32 ─► Mul ─► a:32 ─► Sqrt ─► y@float32 ─► Cast ─► y:16
"""

from collections.abc import Mapping
from dataclasses import replace

from stageline.common.arrays import CODES, DTYPES
from stageline.pipeline.graph.functions import inline_functions
from stageline.pipeline.graph.graph import (
    MEASURING,
    Graph,
    analyse,
    bodies,
    find_operator,
    name_of,
    reads,
    writes,
)
from stageline.pipeline.graph.ir import OPSET, ir
from stageline.pipeline.graph.types import infer_all

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT

_CASTS = "Cast", "CastLike"
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype"
# These compute no new values, so a table of embeddings or a cache that they read can stay small.
_MOVING = {
    *MEASURING,
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def widen(graph: Graph) -> Graph:
    """This takes the graph's model over. A graph without float16 comes back as it is."""
    if not has_float16(graph):
        return graph
    if graph.model.functions:
        inline_functions(graph.model, graph.ops)
        graph = analyse_again(graph)
    _, types = infer_all(graph)
    graph.model.opset_imports.setdefault("", OPSET)
    widening = _Widening(graph, types)
    live = {*graph.nodes, *graph.constants}
    for node in [node for node in graph.model.graph if node in live]:
        widening.rewrite(node)
    widening.narrow_outputs()
    for value in widening.wide:
        value.dtype = _FLOAT
    return analyse_again(graph)


def has_float16(graph: Graph) -> bool:
    graphs = [graph.model.graph, *(each.graph for each in graph.model.functions.values())]
    return any(v.dtype == _HALF for v in graph.inputs) or any(map(_makes_float16, graphs))


def analyse_again(graph: Graph) -> Graph:
    """After a change to its model. The exporter's annotations are carried over."""
    annotations = {
        value: replace(spec, dtype=DTYPES[_FLOAT]) if value.dtype == _FLOAT else spec
        for value, spec in graph.annotations.items()
    }
    again = analyse(graph.model, {*map(name_of, graph.shapes)}, graph.ops)
    return replace(again, annotations={**again.annotations, **annotations})


def _makes_float16(graph: ir.Graph) -> bool:
    """Whether it has weights, constants or casts of that type, at any depth."""
    types: list[object] = [
        weight.dtype
        for each in [graph, *graph.subgraphs()]
        for weight in each.initializers.values()
    ]
    for attribute in (each for node in graph.all_nodes() for each in node.attributes.values()):
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            types.append(attribute.as_tensor().dtype)
        elif attribute.name in _TYPE_ATTRIBUTES:
            types.append(attribute.value)
    return _HALF in types


class _Widening:
    """The state of the rewrite, which takes the nodes in running order."""

    def __init__(self, graph: Graph, types: Mapping[ir.Value, ir.DataType]) -> None:
        self._graph, self._types = graph, types
        self.wide: set[ir.Value] = set()  # these were float16, and are float32 now
        # Those of them that come from a cast. As in ONNX Runtime, only another cast sees them
        # rounded: a model casts there and back for no other reason.
        self._cast: set[ir.Value] = set()
        self._copies: dict[ir.Value, ir.Value] = {}  # each value in the other type
        self._names = {value.name for value in types}

    def rewrite(self, node: ir.Node) -> None:
        halves = [value for value in reads(node) if self._types.get(value) == _HALF]
        wide = [value for value in halves if value in self.wide]
        results = [value for value in writes(node) if self._types.get(value) == _HALF]
        standard = not node.domain and not find_operator(node, self._graph.ops)
        op_type = node.op_type if standard else ""
        if op_type in _CASTS and (source := node.inputs[0]) and writes(node)[0] in self._types:
            self._rewrite_cast(node, source)
        elif not self._takes_float32(node):
            self._read_copies(node, wide)
        elif wide or (halves and op_type not in _MOVING):
            for value in (v for body in bodies(node) for inner in body for v in inner.outputs):
                if value.dtype == _HALF:
                    value.dtype = _FLOAT
            self._read_copies(node, [value for value in halves if value not in wide])
            self.wide.update(results)
            if op_type in _MOVING and self._cast.issuperset(wide):
                self._cast.update(results)

    def narrow_outputs(self) -> None:
        """An output keeps its name and type."""
        main = self._graph.model.graph
        for value in self.wide.intersection(main.outputs):
            copy = self._copy(value)
            copy.name, value.name = value.name, self._new_name(value, "float32")
            for i in [i for i, output in enumerate(main.outputs) if output is value]:
                main.outputs[i] = copy

    def _rewrite_cast(self, node: ir.Node, source: ir.Value) -> None:
        result = node.outputs[0]
        if self._types[result] == _HALF:
            folded = self._graph.is_constant(source)  # ONNX Runtime folds it in float16
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", _HALF if folded else _FLOAT)
            node.resize_inputs(1)
            if not folded:
                self.wide.add(result)
                if source in self._cast or source not in self.wide:
                    self._cast.add(result)
        elif source in self._cast:
            self._read_copies(node, [source])

    def _takes_float32(self, node: ir.Node) -> bool:
        """Whether float32 inputs would change just its float16 outputs, and those to float32."""
        own = find_operator(node, self._graph.ops)
        return not (
            (any(bodies(node)) and not self._is_inlined(node))
            or any(value not in self._types for value in [*reads(node), *writes(node)])
            or any(name in node.attributes for name in _TYPE_ATTRIBUTES)
            or node.op_identifier() in self._graph.model.functions
            or (own and own.returns and CODES[own.returns] == _HALF)
        )

    def _is_inlined(self, node: ir.Node) -> bool:
        """ONNX Runtime rounds around control flow, but not at an If that it can settle early."""
        condition = reads(node)[0]
        settled = self._graph.is_constant(condition) or condition in self._graph.shapes
        nested = any(any(bodies(inner)) for body in bodies(node) for inner in body)
        plain = not nested and not any(map(_makes_float16, bodies(node)))
        return node.op_type == "If" and settled and plain

    def _read_copies(self, node: ir.Node, values: list[ir.Value]) -> None:
        for reader in [node, *(inner for body in bodies(node) for inner in body.all_nodes())]:
            for i, value in enumerate(reader.inputs):
                if value is not None and value in values:
                    reader.replace_input_with(i, self._copy(value, before=node))

    def _copy(self, value: ir.Value, before: ir.Node | None = None) -> ir.Value:
        if value not in self._copies:
            to, suffix = (_HALF, "float16") if value in self.wide else (_FLOAT, "float32")
            self._copies[value] = copy = ir.Value(name=self._new_name(value, suffix))
            cast = ir.node("Cast", [value], {"to": int(to)}, outputs=[copy])
            if before:
                self._graph.model.graph.insert_before(before, cast)
            elif writer := value.producer():
                self._graph.model.graph.insert_after(writer, cast)
        return self._copies[value]

    def _new_name(self, value: ir.Value, suffix: str) -> str:
        """The plain one may be taken, as a GPU stage widens a part that was widened to be cut."""
        name = f"{name_of(value)}@{suffix}"
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name
