"""The types of a graph's tensors, as ONNX Runtime infers them.

Unlike ONNX's own inference, it knows its contrib operators, and checks on the way that it can run
the model. It does not need the weights' values for that.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

from stageline.common.arrays import CODES, DTYPES
from stageline.common.errors import ConfigError
from stageline.pipeline.core.ort import explain, open_session
from stageline.pipeline.core.plan import TensorSpec, UserOperator, libraries_of
from stageline.pipeline.graph.extract import extract
from stageline.pipeline.graph.graph import (
    Graph,
    all_writes,
    declare,
    dimensions,
    find_operator,
    name_of,
)
from stageline.pipeline.graph.ir import OPSET, ir
from stageline.pipeline.graph.weights import SMALL_BYTES

Specs = dict[ir.Value, TensorSpec]

_ORT_TYPES = {f"tensor({ir.DataType(code).name.lower()})": dtype for code, dtype in DTYPES.items()}
# What arithmetic on single sizes is made of. Each writes a tensor, and never a sequence.
_ON_SIZES = {"Add", "Cast", "Ceil", "Div", "Floor", "Gather", "Mul", "Size", "Squeeze", "Sub"}


def is_large(value: ir.Value) -> bool:
    """Whether it is a weight that is better fed to a session than serialized into its model."""
    return value.is_initializer() and bool(
        value.const_value and value.const_value.nbytes > SMALL_BYTES
    )


def is_vector(spec: TensorSpec) -> bool:
    return len(spec.shape or ()) == 1


def infer(graph: Graph, values: Sequence[ir.Value]) -> tuple[str, Specs]:
    """A digest of all but the large weights, and the specs of those `values` that are plain.

    A model that does not load without its annotations gets them back: first only those of the
    vectors that Resize reads, as it has to know the length of its `sizes`.
    """
    vectors = {
        value: spec
        for value, spec in graph.annotations.items()
        if is_vector(spec) and any(node.op_type == "Resize" for node in value.consumers())
    }
    for more in filter(None, [vectors, graph.annotations]):
        with suppress(ConfigError):
            return infer_part(graph, graph.nodes, values)
        for value, spec in more.items():
            declare(value, spec)
    return infer_part(graph, graph.nodes, values)


def infer_all(graph: Graph) -> tuple[Specs, dict[ir.Value, ir.DataType]]:
    """The specs of the computed tensors, constants too, and the types of those and the rest."""
    live = {*graph.nodes, *graph.constants}
    _, specs = infer(graph, all_writes(node for node in graph.model.graph if node in live))
    given = [*graph.inputs, *graph.model.graph.initializers.values()]
    types = {v: v.dtype for v in given if isinstance(v.type, ir.TensorType) and v.dtype}
    return specs, types | {value: ir.DataType(CODES[spec.dtype]) for value, spec in specs.items()}


def infer_part(
    graph: Graph,
    nodes: Sequence[ir.Node],
    values: Sequence[ir.Value],
    declared: Iterable[TensorSpec] = (),
) -> tuple[str, Specs]:
    """Like `infer`, for a model of just `nodes`, with the annotations in `declared`."""
    large = set(filter(is_large, graph.model.graph.initializers.values()))
    model = extract(graph, nodes, values, as_inputs=large, declared=declared)
    for node in list(model.graph):
        if operator := find_operator(node, graph.ops):
            _stand_in(node, operator)
    # An empty shape is how it reports both a scalar and an unknown rank. Shape tells them apart,
    # which matters where scalars are joined into the sizes of another tensor.
    copies = dict(zip(values, model.graph.outputs, strict=True))
    doubtful = [
        v for v in values if v in graph.shapes and (n := v.producer()) and n.op_type in _ON_SIZES
    ]
    for value in doubtful:
        rank = ir.Value(name=f"{name_of(value)}@shape")
        model.graph.append(ir.node("Shape", [copies[value]], outputs=[rank]))
        model.graph.outputs.append(rank)
    skeleton = ir.to_proto(model).SerializeToString()
    try:
        session = open_session(skeleton, optimize=False, libraries=libraries_of(graph.ops))
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        unknown = "not a registered function" in str(error)
        remedy = "define it in a file under `ops`" if unknown else "export it for an older opset"
        raise ConfigError(
            f"ONNX Runtime cannot load it: {explain(error)} ({remedy}, or upgrade onnxruntime)"
        ) from error
    found = session.get_outputs()
    shapes = {v: dimensions(each.shape) or None for v, each in zip(values, found, strict=False)}
    for value, rank in zip(doubtful, found[len(values) :], strict=True):
        shapes[value] = () if rank.shape == [0] else shapes[value]
    return hashlib.sha256(skeleton).hexdigest(), {
        value: TensorSpec(each.name, _ORT_TYPES[each.type], shapes[value])
        for value, each in zip(values, found, strict=False)
        if each.type in _ORT_TYPES
    }


def _stand_in(node: ir.Node, operator: UserOperator) -> None:
    """Turn the node into standard ones whose output has the same type and shape."""
    assert node.graph
    added: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        output = ir.Value(name=f"{name_of(node.outputs[0])}@like{len(added)}")
        added.append(ir.node(op_type, inputs, attributes, outputs=[output]))
        return output

    first = node.inputs[0]
    result = add("Cast", first, to=CODES[operator.returns]) if operator.returns else first
    for other in node.inputs[1:]:
        result = add("Expand", result, add("Shape", other))
    node.graph.insert_before(node, added)
    node.domain, node.op_type = "", "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, result)
    node.graph.opset_imports.setdefault("", OPSET)
