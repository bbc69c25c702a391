"""Where a running pipeline's time goes: by stage, by worker and by node."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.cores import cpu_quota, usable_cores
from stageline.pipeline.core.plan import Device, Plan
from stageline.pipeline.core.topology import Topology
from stageline.pipeline.graph.graph import display_name
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.pipeline import Pipeline
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.planner.sample import sample_of
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.trace import StageTrace, trace
from stageline.pipeline.tools.load import Stages, bottleneck, stage_report, stage_totals
from stageline.pipeline.tools.timeline import Slice, lay_out, recorded_runs
from stageline.pipeline.tools.traffic import Traffic, find_traffic
from stageline.pipeline.tools.workload import Answers, Times, Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeTime:
    """The measured time of one node in its stage."""

    stage: str
    node: str
    operator: str
    seconds: float  # with the nodes that are fused into it


@dataclass(frozen=True)
class Track:
    """One worker's part of the timeline."""

    stage: int
    replica: int
    name: str
    device: Device
    slices: list[Slice]
    busy: float  # the share of its time in which it runs, with the pipeline full

    @property
    def where(self) -> str:
        return f"{self.device} at {self.device.site}" if self.device.site else str(self.device)


@dataclass(frozen=True)
class Profile:
    """All that is measured of a pipeline while it runs full."""

    config: Config
    plan: Plan
    described: Stages  # by `describe`
    stages: Stages  # by `stage_report`
    rate: float  # requests or tokens per second
    front: float  # the cores that the front process keeps busy
    cores: float  # that there are for it and the workers here
    slices: list[Slice]
    traffic: list[Traffic]
    nodes: list[NodeTime]  # the slowest first
    times: Times = field(default_factory=dict)  # that callers waited
    load: str = ""  # the workload, in words

    @property
    def slowest(self) -> int:
        return [stage.name for stage in self.plan.stages].index(bottleneck(self.stages))

    @cached_property
    def topology(self) -> Topology:
        return Topology.of(self.plan)

    def in_line(self, a: int, b: int) -> bool:
        """Whether one of two stages waits for the other. If not, they run side by side."""
        return min(a, b) in self.topology.ancestors[max(a, b)]

    @property
    def has_branches(self) -> bool:
        return not all(self.in_line(i, i + 1) for i in range(len(self.stages) - 1))

    def follows(self, stage: int) -> list[int]:
        """The stages that it waits for with none in between."""
        return [i for i, after in enumerate(self.topology.after) if stage in after]

    @cached_property
    def tracks(self) -> list[Track]:
        """`busy` comes from the rate, so that filling and draining do not count as rest.

        A language model's steps are not its tokens, and its rate counts all of the time anyway.
        """
        tracks, elapsed = [], max(each.end for each in self.slices)
        for i, stage in enumerate(self.plan.stages):
            runs = [each for each in self.slices if each.stage == i]
            # Ids are counted by their span, since a stage's own batch reports only one id.
            ids = [end for each in runs for end in (each.requests[0], each.requests[-1])]
            requests = max(ids, default=0) - min(ids, default=0) + 1
            for replica, placement in enumerate(stage.replicas):
                own = [each for each in runs if each.replica == replica]
                seconds = sum(each.end - each.start for each in own)
                name = f"{stage.name} #{replica}" if len(stage.replicas) > 1 else stage.name
                busy = seconds / (elapsed if self.plan.decoder else requests / self.rate)
                tracks.append(Track(i, replica, name, placement.device, own, min(1, busy)))
        return tracks

    def busy(self, stage: int) -> float:
        own = [track.busy for track in self.tracks if track.stage == stage]
        return sum(own) / len(own)


def take_profile(pipeline: Pipeline, config: Config, workload: Workload, seconds: float) -> Profile:
    plan = pipeline._engine.plan
    workload.warm_up(pipeline)
    before, started, used = stage_totals(pipeline), time.monotonic(), time.process_time()
    with recorded_runs(pipeline._engine) as runs:
        rate, times = workload.run_full(pipeline, seconds)
    front = (time.process_time() - used) / (time.monotonic() - started)
    log.info("timing the nodes")
    sample = sample_of(plan, config) if isinstance(workload, Answers) else {**workload.request}
    sample |= {each.input: each.zeros(sample) for each in plan.state}
    inputs = [sample[spec.name] for spec in plan.inputs]
    steps, joining = trace(plan, inputs), config.stage_batching
    return Profile(
        config,
        plan,
        pipeline.describe()["stages"],
        stage_report(pipeline, before),
        rate,
        front,
        min(len(usable_cores()), cpu_quota()),
        lay_out(runs, [i for i, each in enumerate(plan.stages) if each.name in joining]),
        find_traffic(plan, inputs, steps),
        sorted(_time_nodes(plan, steps), key=lambda node: -node.seconds),
        times,
        str(workload),
    )


def _time_nodes(plan: Plan, steps: Sequence[StageTrace]) -> Iterator[NodeTime]:
    """Measured afresh. Nodes that take no time of their own are left out."""
    with ProbeProcess() as probe:
        for stage, step in zip(plan.stages, steps, strict=True):
            if stage.part.function:
                continue
            model = load_model(stage.part.path, stage.part.shapes, stage.part.ops)
            speed = NodeProfiler(probe, model, step.inputs).measure_speed(stage.replicas[0])
            for node, seconds in zip(model.graph.nodes, speed.seconds, strict=True):
                if seconds:
                    yield NodeTime(stage.name, display_name(node), node.op_type, seconds)
