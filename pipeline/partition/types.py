"""The types of a graph's tensors, as ONNX Runtime infers them.

Unlike ONNX's own inference, it knows its contrib operators, and checks on the way that it can run
the model. It does not need the weights' values for that.
"""

import hashlib
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from stageline.pipeline.ort import explain, open_session
from stageline.pipeline.partition.graph import Graph, find_operator, name_of
from stageline.pipeline.partition.split import extract
from stageline.pipeline.partition.weights import SMALL_BYTES
from stageline.pipeline.plan import Dimension, TensorSpec, UserOperator
from stageline.proto.arrays import CODES, DTYPES
from stageline.proto.errors import ConfigError

_ORT_TYPES = {f"tensor({ir.DataType(code).name.lower()})": dtype for code, dtype in DTYPES.items()}


def is_large(value: ir.Value) -> bool:
    """Whether it is a weight that is better fed to a session than serialized into its model."""
    return value.is_initializer() and bool(
        value.const_value and value.const_value.nbytes > SMALL_BYTES
    )


def infer(graph: Graph, values: Sequence[ir.Value]) -> tuple[str, dict[ir.Value, TensorSpec]]:
    """A digest of all but the large weights, and the specs of those `values` that are plain."""
    large = set(filter(is_large, graph.model.graph.initializers.values()))
    model = extract(graph, graph.nodes, values, as_inputs=large)
    for node in list(model.graph):
        if operator := find_operator(node, graph.ops):
            _stand_in(node, operator)
    skeleton = ir.to_proto(model).SerializeToString()
    try:
        session = open_session(skeleton, optimize=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        unknown = "not a registered function" in str(error)
        remedy = "define it in a file under `ops`" if unknown else "export it for an older opset"
        raise ConfigError(
            f"ONNX Runtime cannot load it: {explain(error)} ({remedy}, or upgrade onnxruntime)"
        ) from error
    return hashlib.sha256(skeleton).hexdigest(), {
        # An empty shape is how it reports both a scalar and an unknown rank.
        value: TensorSpec(found.name, _ORT_TYPES[found.type], dimensions(found.shape) or None)
        for value, found in zip(values, session.get_outputs(), strict=True)
        if found.type in _ORT_TYPES
    }


def dimensions(sizes: Iterable[Dimension]) -> tuple[Dimension, ...]:
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)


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
    node.graph.opset_imports.setdefault("", 17)
