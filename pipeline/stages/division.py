"""Divides a stage's nodes into segments, each of which one library runs in one go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

import numpy as np

from stageline.common.arrays import STRING, Array, DType
from stageline.common.errors import ConfigError
from stageline.pipeline.graph.graph import Graph, find_operator, label, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.lowering import steers
from stageline.pipeline.kernels.operators import NodeContext, Operator
from stageline.pipeline.kernels.support import built_in, obstacle
from stageline.pipeline.partition.places import crossing, find_spans
from stageline.pipeline.stages.ops import definition_for, gpu_operator

RunsOn = Literal["gpu", "onnxruntime", "openvino", "numpy"]

# Only these are faster in bfloat16. The others go along with them, to be fused.
_PRODUCTS = {"Conv", "Gemm", "MatMul"}
_COMPANIONS = {
    *("Add", "Div", "Mul", "Neg", "Pow", "Sqrt", "Sub", "Where"),
    *("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    *("BatchNormalization", "LayerNormalization", "ReduceMean", "Softmax"),
    *("AveragePool", "GlobalAveragePool", "MaxPool"),
    *("Concat", "Flatten", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
}
_ON_SHAPES = {"Cast", "Gather"}


@dataclass
class Segment:
    """Consecutive nodes that one library runs."""

    runs_on: RunsOn
    # For a GPU: the operator of each node, or None for arithmetic on shapes.
    nodes: dict[ir.Node, Operator | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Division:
    """A stage's segments, in running order."""

    segments: list[Segment]
    on_cpu: list[str]  # for each node that the GPU cannot run, the reason


def divide(graph: Graph, types: Mapping[ir.Value, DType], gpu: bool) -> Division:
    segments: list[Segment] = []
    on_cpu: list[str] = []
    for node, is_held in zip(graph.nodes, _find_held(graph, types), strict=False):
        context = NodeContext(node, graph.opset, types)
        own = find_operator(node, graph.ops)
        operator = gpu_operator(definition_for(context, own)) if own else built_in(node)
        last = segments[-1] if segments else None
        runs_on: RunsOn = "numpy" if own else "onnxruntime"
        if own and is_held:
            raise ConfigError(f"the {label(node)} comes between a sequence and its reader")
        if gpu and _is_shape_arithmetic(graph, context):
            runs_on, operator = runs_on if last and last.runs_on == runs_on else "gpu", None
        elif gpu:
            reason = obstacle(context, operator) or (is_held and "a sequence is in use around it")
            runs_on = runs_on if reason else "gpu"
            on_cpu += [f"{label(node)}: {reason}"] if reason else []
        if last is None or last.runs_on != runs_on or _must_end(last, graph, node, operator):
            segments.append(Segment(runs_on))
        segments[-1].nodes[node] = operator
    return Division(segments, on_cpu)


def _find_held(graph: Graph, types: Mapping[ir.Value, DType]) -> Array:
    """A sequence, say, cannot leave ONNX Runtime, which so gets each node up to its last reader."""
    spans = find_spans(graph.nodes)
    return crossing(spans, {value: 1 for value in spans if value not in types}, len(graph.nodes))


def _is_shape_arithmetic(graph: Graph, context: NodeContext) -> bool:
    values = [*reads(context.node), *writes(context.node)]
    plain = all(context.types.get(value, STRING) != STRING for value in values)
    return plain and graph.shapes.issuperset(writes(context.node))


def _must_end(segment: Segment, graph: Graph, node: ir.Node, operator: Operator | None) -> bool:
    """A value that steers shapes has to be on the host before the launches that it steers."""
    if segment.runs_on != "gpu":
        return segment.runs_on == "numpy"
    late = (value for value in steers(node, operator) if value not in graph.shapes)
    return any(value.producer() in segment.nodes for value in late)


def split_off_bf16(
    graph: Graph, segments: Sequence[Segment], types: Mapping[ir.Value, DType]
) -> list[Segment]:
    """The segments, with each run of nodes that suits bfloat16 taken out of ONNX Runtime's.

    OpenVINO holds integers in 32 bits, and gives zeros for an index that is out of range. So it
    gets only float32 arithmetic of the common kinds, and the arithmetic on shapes in between.
    """
    held = dict(zip(graph.nodes, _find_held(graph, types), strict=False))
    divided: list[Segment] = []
    for segment in segments:
        if segment.runs_on != "onnxruntime":
            divided.append(segment)
            continue
        for fit, run in groupby(
            segment.nodes, lambda n: not held[n] and _suits_bf16(graph, n, types)
        ):
            nodes = dict.fromkeys(run)
            if fit and any(node.op_type in _PRODUCTS for node in nodes):
                divided.append(Segment("openvino", nodes))
            elif divided and divided[-1].runs_on == "onnxruntime":
                divided[-1].nodes |= nodes
            else:
                divided.append(Segment("onnxruntime", nodes))
    return divided


def _suits_bf16(graph: Graph, node: ir.Node, types: Mapping[ir.Value, DType]) -> bool:
    values = [*reads(node), *writes(node)]
    if node.domain or any(types.get(value) not in (np.float32, np.int64, bool) for value in values):
        return False
    if node.op_type in _ON_SHAPES:
        sizes, *indices = reads(node)
        return (
            sizes in graph.shapes
            and types[sizes] == np.int64
            and all(map(graph.is_constant, indices))
        )
    data = (value for value in values if not (value in graph.shapes or graph.is_constant(value)))
    return (
        node.op_type in _PRODUCTS | _COMPANIONS
        and all(types[value] != np.int64 for value in data)
        and not node.attributes.get_int("ceil_mode", 0)  # the two differ on the last window
    )
