"""Divides a stage's nodes into segments, each of which one engine runs in one go."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stageline.common.arrays import STRING, Array, DType
from stageline.common.errors import ConfigError
from stageline.pipeline.graph.graph import Graph, find_operator, label, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.lowering import steers
from stageline.pipeline.kernels.operators import NodeContext, Operator
from stageline.pipeline.kernels.support import built_in, obstacle
from stageline.pipeline.partition.places import crossing, find_spans
from stageline.pipeline.stages.ops import definition_for

Runner = Literal["gpu", "onnxruntime", "openvino", "numpy"]


@dataclass
class Segment:
    engine: Runner
    # For a GPU: the operator of each node, or None for arithmetic on shapes.
    nodes: dict[ir.Node, Operator | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Division:
    segments: list[Segment]
    on_cpu: list[str]  # for each node that the GPU cannot run, the reason


def divide(graph: Graph, types: Mapping[ir.Value, DType], gpu: bool) -> Division:
    segments: list[Segment] = []
    on_cpu: list[str] = []
    for node, is_held in zip(graph.nodes, find_held(graph, types), strict=False):
        site = NodeContext(node, graph.opset, types)
        own = find_operator(node, graph.ops)
        operator = Operator.of(definition_for(site, own)) if own else built_in(node)
        last = segments[-1] if segments else None
        engine: Runner = "numpy" if own else "onnxruntime"
        if own and is_held:
            raise ConfigError(f"the {label(node)} comes between a sequence and its reader")
        if gpu and _is_shape_arithmetic(graph, site):
            engine, operator = engine if last and last.engine == engine else "gpu", None
        elif gpu:
            reason = obstacle(site, operator) or (is_held and "a sequence is in use around it")
            engine = engine if reason else "gpu"
            on_cpu += [f"{label(node)}: {reason}"] if reason else []
        if last is None or last.engine != engine or _must_end(last, graph, node, operator):
            segments.append(Segment(engine))
        segments[-1].nodes[node] = operator
    return Division(segments, on_cpu)


def find_held(graph: Graph, types: Mapping[ir.Value, DType]) -> Array:
    """A sequence, say, cannot leave ONNX Runtime, which so gets each node up to its last reader."""
    spans = find_spans(graph.nodes)
    return crossing(spans, {value: 1 for value in spans if value not in types}, len(graph.nodes))


def _is_shape_arithmetic(graph: Graph, site: NodeContext) -> bool:
    values = [*reads(site.node), *writes(site.node)]
    plain = all(site.types.get(value, STRING) != STRING for value in values)
    return plain and graph.shapes.issuperset(writes(site.node))


def _must_end(segment: Segment, graph: Graph, node: ir.Node, operator: Operator | None) -> bool:
    """A value that steers shapes has to be on the host before the launches that it steers."""
    if segment.engine != "gpu":
        return segment.engine == "numpy"
    late = (value for value in steers(node, operator) if value not in graph.shapes)
    return any(value.producer() in segment.nodes for value in late)
