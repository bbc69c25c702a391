"""A model as the partitioner sees it: nodes in running order, and the tensors between them."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from stageline.common.arrays import CODES, DTYPES
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Dimension, TensorSpec, UserOperator
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.quantized import dequantize_at_each_reader

MEASURING = "Shape", "Size"  # these read their input's shape, not its values

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@dataclass(frozen=True)
class Graph:
    """A model's nodes in running order. Each of `nodes` goes to exactly one stage.

    Nodes that compute only from weights are not among them: they are copied into every stage
    that reads them, so that their values need not travel with each request.
    """

    model: ir.Model
    nodes: tuple[ir.Node, ...]
    constants: frozenset[ir.Node]
    shapes: frozenset[ir.Value]  # the tensors that follow from shapes and weights alone
    inputs: tuple[ir.Value, ...]
    outputs: tuple[tuple[str, ir.Value], ...]  # each is written by one of `nodes`
    ops: Collection[UserOperator]
    annotations: Mapping[ir.Value, TensorSpec]  # the exporter's, which may be stale

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def is_constant(self, value: ir.Value) -> bool:
        return value.is_initializer() or value.producer() in self.constants

    def inputs_of(self, nodes: Collection[ir.Node]) -> list[ir.Value]:
        """What these nodes have to be given: all that they read but their own and the constants."""
        own = set(nodes)
        return [v for v in all_reads(nodes) if v.producer() not in own and not self.is_constant(v)]

    def outputs_of(self, nodes: Collection[ir.Node]) -> list[ir.Value]:
        """What the other nodes and the caller read of theirs."""
        own, results = set(nodes), (value for _, value in self.outputs)
        wanted = {*results, *all_reads(node for node in self.nodes if node not in own)}
        return [value for value in all_writes(nodes) if value in wanted]

    def random_values(self) -> set[ir.Value]:
        """The tensors that depend on a random draw."""
        found: set[ir.Value] = set()
        for node in self.nodes:
            if _is_random(node, self.model) or not found.isdisjoint(reads(node)):
                found.update(writes(node))
        return found

    def weights_of(self, nodes: Iterable[ir.Node]) -> dict[object, int]:
        """The bytes of each weight that the nodes read, directly or through constant nodes.

        One in float16 is held in float32, unless it is only looked up.
        """
        own = list(nodes)
        own += needed_for(filter(self.is_constant, all_reads(own)))
        tensors: dict[object, ir.TensorProtocol | None] = {v: v.const_value for v in all_reads(own)}
        tensors |= {n: n.attributes.get_tensor("value") for n in own if n.op_type == "Constant"}
        computed = {*all_reads(node for node in own if node.op_type != "Gather")}
        return {
            key: tensor.nbytes
            * (2 if tensor.dtype == ir.DataType.FLOAT16 and key in computed else 1)
            for key, tensor in tensors.items()
            if tensor is not None
        }


def analyse(
    model: ir.Model, shape_inputs: Container[str] = (), ops: Collection[UserOperator] = ()
) -> Graph:
    """Take the model over: sort it, set its annotations aside and give every output a node."""
    graph = model.graph
    try:
        graph.sort()
    except ValueError as error:
        raise ConfigError("its graph has a cycle; export it again") from error
    dequantize_at_each_reader(graph)
    live = needed_for(graph.outputs)
    for value in [*graph.outputs, *all_reads(live)]:
        if not (value.producer() or value.is_initializer() or value.is_graph_input()):
            raise ConfigError(f"nothing in it writes the tensor {value.name!r}; export it again")

    constants: set[ir.Node] = set()
    shapes = {value for value in graph.inputs if value.name in shape_inputs}
    nodes: list[ir.Node] = []
    for node in filter(live.__contains__, graph):
        varying = [v for v in reads(node) if not (v.is_initializer() or v.producer() in constants)]
        own = _check_user_operator(node, ops)  # only a worker can run it
        settled = shapes.issuperset(varying) and not own and not _is_random(node, model)
        if settled and not varying:
            constants.add(node)
            continue
        nodes.append(node)
        if settled or (node.op_type in MEASURING and not own and not node.domain):
            shapes.update(writes(node))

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
    annotations = {}
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name and value.shape is not None and (spec := spec_of(value)):
                annotations[value] = spec
            value.shape = None
            if node.graph is graph:
                value.type = None

    inputs = tuple(value for value in graph.inputs if not value.is_initializer())
    return Graph(
        model,
        tuple(nodes),
        frozenset(constants),
        frozenset(shapes),
        inputs,
        tuple(outputs),
        ops,
        annotations,
    )


def name_of(value: ir.Value) -> str:
    assert value.name, "an omitted input or output is not a tensor"
    return value.name


def spec_of(value: ir.Value) -> TensorSpec | None:
    """What the model says of it, if that is a plain tensor."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype not in DTYPES:
        return None
    shape = None
    if value.shape is not None:
        shape = dimensions(s if isinstance(s, int) else s.value for s in value.shape)
    return TensorSpec(name_of(value), DTYPES[value.type.dtype], shape)


def declare(value: ir.Value, spec: TensorSpec) -> None:
    value.type = ir.TensorType(ir.DataType(CODES[spec.dtype]))
    value.shape = None if spec.shape is None else ir.Shape(spec.shape)


def dimensions(sizes: Iterable[Dimension]) -> tuple[Dimension, ...]:
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)


def display_name(node: ir.Node) -> str:
    return node.name or name_of(writes(node)[0])


def label(node: ir.Node) -> str:
    return f"{node.op_type} node {display_name(node)!r}"


def find_operator(node: ir.Node, ops: Iterable[UserOperator]) -> UserOperator | None:
    return next((op for op in ops if (op.domain, op.name) == (node.domain, node.op_type)), None)


def _check_user_operator(node: ir.Node, ops: Collection[UserOperator]) -> bool:
    """Whether the node is of a user's operator. Raises ConfigError if one is misused in it."""
    for inner in (inner for body in bodies(node) for inner in body) if ops else ():
        if _check_user_operator(inner, ops):
            raise ConfigError(f"an operator from `ops` cannot stand inside the {label(node)}")
    own = find_operator(node, ops) is not None
    if own and (len(node.outputs) != 1 or not node.inputs or None in node.inputs):
        raise ConfigError(f"the {label(node)} is from `ops`, and needs inputs and one output")
    return own


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and whatever its bodies read from the graph around it."""
    found = dict.fromkeys(value for value in node.inputs if value is not None)
    for body in bodies(node):
        used = [*body.outputs, *all_reads(body)]
        found |= dict.fromkeys(value for value in used if _home(value) is not body)
    return list(found)


def writes(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def all_reads(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in reads(node)))


def all_writes(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in writes(node)]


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


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


def may_train(dropout: ir.Node) -> bool:
    """Whether a Dropout may drop anything."""
    mode = dropout.inputs[2] if len(dropout.inputs) > 2 else None
    fixed = None if mode is None else ir.convenience.get_const_tensor(mode)
    return mode is not None and (fixed is None or bool(fixed.numpy()))


def _is_random(node: ir.Node, model: ir.Model) -> bool:
    if node.op_type == "Dropout" and may_train(node):
        return True
    inner = [*model.functions.get(node.op_identifier(), ()), *(n for b in bodies(node) for n in b)]
    return node.op_type in _RANDOM or any(_is_random(each, model) for each in inner)
