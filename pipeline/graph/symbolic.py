"""What ONNX can prove of a model's shapes, with none of its annotations taken on trust."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import onnx

from stageline.pipeline.core.plan import Dimension

Shapes = dict[str, tuple[Dimension, ...]]


def infer_shapes(
    model: onnx.ModelProto, given: Mapping[str, Sequence[str | None]], follow_values: bool = False
) -> onnx.ModelProto:
    """A copy that is annotated afresh, in which sizes of the same name are equal.

    `given` names some sizes of any tensors. Each other open size of an input gets its own name.
    `follow_values` also follows sizes through the arithmetic on shapes.
    """
    fresh = onnx.ModelProto()
    fresh.CopyFrom(model)
    _forget(fresh.graph)
    for value in fresh.graph.input:
        names = dict(enumerate(given.get(value.name, ())))
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_param = names.get(axis) or f"{value.name}[{axis}]"
    made = (name for node in fresh.graph.node for name in node.output if name in given)
    fresh.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, given[name])
        for name in made
    )
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_shapes(fresh, data_prop=follow_values)
    return fresh


def shapes_in(graph: onnx.GraphProto) -> Shapes:
    """The shapes of the graph's own tensors whose rank is known."""
    shapes: Shapes = {weight.name: tuple(weight.dims) for weight in graph.initializer}
    for value in (*graph.value_info, *graph.output, *graph.input):
        if value.type.tensor_type.HasField("shape"):
            shapes[value.name] = tuple(
                dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
                for dim in value.type.tensor_type.shape.dim
            )
    return shapes


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def graphs_in(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph itself, and then its bodies at every depth."""
    graphs = [graph]
    for each in graphs:
        graphs += (body for node in each.node for body in bodies(node))
    return graphs


def _forget(main: onnx.GraphProto) -> None:
    for graph in graphs_in(main):
        graph.ClearField("value_info")
        for value in (*graph.output, *(() if graph is main else graph.input)):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
            else:
                value.ClearField("type")
