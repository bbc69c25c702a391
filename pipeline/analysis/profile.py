"""The time of each node of a Plan, on its stage's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stageline.pipeline.analysis.trace import trace
from stageline.pipeline.partition.graph import display_name
from stageline.pipeline.plan import Plan
from stageline.pipeline.planning.meter import Meter
from stageline.pipeline.planning.model import load_model
from stageline.proto.arrays import Array


@dataclass(frozen=True)
class NodeTime:
    stage: str
    node: str
    operator: str
    seconds: float  # with the nodes that are fused into it


def time_nodes(plan: Plan, inputs: Sequence[Array]) -> Iterator[NodeTime]:
    """Measured afresh. Nodes that take no time of their own are left out."""
    for stage, step in zip(plan.stages, trace(plan, inputs), strict=True):
        if stage.part.function:
            continue
        model = load_model(stage.part.path, stage.part.shapes, stage.part.ops)
        speed = Meter(model, step.inputs).measure_speed(stage.replicas[0])
        for node, seconds in zip(model.graph.nodes, speed.seconds, strict=True):
            if seconds:
                yield NodeTime(stage.name, display_name(node), node.op_type, seconds)
