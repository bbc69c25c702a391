"""What `plan` lays out: a configuration's models and functions, and the work to measure them on."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config, StageConfig
from stageline.pipeline.core.plan import Part, Plan
from stageline.pipeline.core.topology import Topology
from stageline.pipeline.graph.decoder import fitted
from stageline.pipeline.graph.decoding import for_decoding
from stageline.pipeline.graph.model import Model, load_model
from stageline.pipeline.partition.kept import Kept, find_cache
from stageline.pipeline.partition.prediction import Goal
from stageline.pipeline.planner.placing import Placed, place
from stageline.pipeline.planner.planner import make_reference
from stageline.pipeline.planner.sample import decoding_step, sample_of
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.probe.trace import StageTrace, Tracer
from stageline.pipeline.tools.load import enough_for
from stageline.pipeline.tools.workload import Answers, Requests, Sequences, Workload

_PROMPT_TOKENS, _ANSWER_TOKENS = 8, 32  # the ratio of `bench`, but short enough for a trial

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Unit:
    """A whole model or a function, with the stages that the configuration gives it."""

    stages: Sequence[Placed]  # as they would be placed without `plan`
    part: Part
    model: Model | None  # as it will be cut
    sample: Arrays  # its inputs, for one run
    sources: Sequence[int] = ()  # the units whose outputs it reads
    in_order: bool = False  # requests have to pass it in the order of their admission
    cache: Sequence[Kept] = ()

    @property
    def batched(self) -> list[str]:
        """The inputs that have rows."""
        specs = {spec.name: spec for spec in self.model.inputs} if self.model else {}
        inputs = self.sample.items()
        return [n for n, a in inputs if (specs[n].has_rows(a) if n in specs else a.ndim)]

    @property
    def rows(self) -> int:
        """Of one request."""
        return len(self.sample[self.batched[0]]) if self.batched else 0


class Subject(NamedTuple):
    """A configuration in which `plan` fills in what is open."""

    config: Config
    plan: Plan  # with a stage for each unit; its files are gone
    units: Sequence[Unit]
    load: Workload
    results: int = 1  # of one run: a request's, or a token for each sequence of a group


def read_subject(config: Config, workers: int, goal: Goal) -> Subject:
    """`workers` is the number of devices that were listed."""
    if config.cluster:
        raise ConfigError("`plan` cannot choose devices in a `cluster`, as Ray does; remove that")
    placed = iter(place(config))
    lines = [[next(placed) for _ in group] for group in config.groups]
    with tempfile.TemporaryDirectory() as folder:
        plan = make_reference(config, Path(folder))
        if plan.decoder:
            return _generating(config, plan, lines[0], workers, goal)
        sample = sample_of(plan, config)
        steps = [*_trace(plan, [*sample.values()])]
    topology, in_order = Topology.of(plan), set[int]()
    for i, (stage, step) in enumerate(zip(plan.stages, steps, strict=True)):
        if stage.part.function and not all(map(_same, step.first.values(), step.outputs.values())):
            log.warning(
                "stage %r answers the same inputs differently, so it may remember requests; "
                "planning without replicas and batches up to there",
                stage.name,
            )
            in_order |= {i, *topology.ancestors[i]}
    units = [
        Unit(line, stage.part, _load(config, line, stage.part), step.inputs, own, i in in_order)
        for i, (line, stage, step, own) in enumerate(
            zip(lines, plan.stages, steps, topology.sources, strict=True)
        )
    ]
    request = {spec.name: sample[spec.name] for spec in plan.given}
    if config.state:
        joined = max((each.max_size for each in config.stage_batching.values()), default=1)
        callers = enough_for(max(workers, len(config.line))) * joined
        callers = min(config.state.max_sequences, callers)
        return Subject(config, plan, units, Sequences(request, sequences=callers))
    return Subject(config, plan, units, Requests(request))


def _trace(plan: Plan, inputs: Sequence[Array]) -> Iterator[StageTrace]:
    """A model whose outputs no stage reads is not run, since it may not fit in one process."""
    read = {tensor for stage in plan.stages for tensor in stage.reads}
    with ProbeProcess() as probe:
        tracer = Tracer(probe, enumerate(inputs))
        for stage in plan.stages:
            if stage.part.function or not read.isdisjoint(stage.writes):
                yield tracer.run_stage(stage, stage.replicas[0])
            else:
                feeds = zip(stage.part.inputs, stage.reads, strict=True)
                yield StageTrace({name: tracer.tensors[tensor] for name, tensor in feeds}, {}, {})


def _same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _load(config: Config, line: Sequence[Placed], part: Part) -> Model | None:
    source = line[0].config.model or config.model or ""
    return None if part.function else load_model(source, ops=part.ops, settable=part.inputs)


def _generating(
    config: Config, plan: Plan, line: Sequence[Placed], workers: int, goal: Goal
) -> Subject:
    generate, part = config.generate, plan.stages[0].part
    assert generate and plan.decoder and config.model
    model = for_decoding(load_model(config.model, ops=part.ops), plan.decoder)
    decoder = fitted(plan.decoder, model)
    context = generate.context(decoder)
    at_once = generate.max_sequences if goal == "throughput" else 1
    measured = {
        "generate": generate.model_copy(update={"max_sequences": at_once}),
        "stages": [StageConfig()] * max(workers, sum(stage.workers for stage in config.line)),
    }
    step = decoding_step(decoder, config.model_copy(update=measured))
    cache = find_cache(model.graph, decoder, context * generate.max_sequences)
    prompt = max(1, min(_PROMPT_TOKENS, context // 4))
    return Subject(
        config,
        plan,
        [Unit(line, part, model, step, cache=cache)],
        Answers(generate.max_sequences, prompt, min(_ANSWER_TOKENS, context - prompt)),
        len(step[decoder.cache[0].past]),
    )
