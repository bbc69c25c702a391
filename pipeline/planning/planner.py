"""From a `Config` to a `Plan`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from stageline.pipeline import trials
from stageline.pipeline.config import Config, StageConfig
from stageline.pipeline.lab import Lab
from stageline.pipeline.partition.split import used_operators
from stageline.pipeline.plan import (
    Device,
    Part,
    Placement,
    Plan,
    Precision,
    TensorSpec,
    UserOperator,
)
from stageline.pipeline.planning.cores import Demand, any_cpu, cpu_quota, share_cores, usable_cores
from stageline.pipeline.planning.cutting import Placed, cut_model
from stageline.pipeline.planning.devices import Machine
from stageline.pipeline.planning.model import Model, load_model
from stageline.pipeline.planning.sample import Sampler
from stageline.pipeline.planning.wiring import Offer, Source, Wiring
from stageline.pipeline.stages import python
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

Sample = Callable[[], Mapping[str, Array]]
Divide = Callable[[Model, Sequence[StageConfig], Sample], list[Part]]

log = logging.getLogger(__name__)


def make_plan(config: Config, folder: Path) -> Plan:
    """The plan's stage files are written into `folder`."""
    placed = {stage.config.name: stage for stage in _place(config.line)}

    def divide(model: Model, stages: Sequence[StageConfig], sample: Sample) -> list[Part]:
        own = folder / str(list(placed).index(stages[0].name))
        return cut_model(model, [placed[stage.name] for stage in stages], sample, own)

    plan = _Line(config).plan(divide, {name: stage.replicas for name, stage in placed.items()})
    timed = (replace(stage, timeout=placed[stage.name].config.timeout) for stage in plan.stages)
    return replace(plan, stages=tuple(timed))


def make_reference(config: Config) -> Plan:
    """The same computation with every model whole, in its original file, on the CPU."""

    def keep_whole(model: Model, *_: object) -> list[Part]:
        outputs = dict.fromkeys(spec.name for spec, _ in model.outputs)
        return [
            Part(
                str(model.path),
                [spec.name for spec in model.inputs],
                list(outputs),
                ops=used_operators(model.graph, model.graph.nodes),
            )
        ]

    stages = {group[0].name: [any_cpu()] for group in config.groups}
    return _Line(config, whole=True).plan(keep_whole, stages)


def _place(line: Sequence[StageConfig]) -> list[Placed]:
    machine = Machine()
    devices = [
        [machine.choose(stage.name, [device]) for device in stage.replicas]
        if isinstance(stage.replicas, list)
        else [machine.choose(stage.name, stage.device)] * stage.replicas
        for stage in line
    ]
    demands = [
        Demand(stage.name, [_needs_cores(stage, each) for each in own], stage.cores, stage.threads)
        for stage, own in zip(line, devices, strict=True)
    ]
    shares = share_cores(demands, usable_cores(), cpu_quota())
    return [
        Placed(
            stage,
            [
                Placement(d, s.cores, s.threads, stage.capture, _precision(stage, d), stage.strict)
                for d, s in zip(own, share, strict=True)
            ],
            list(map(machine.info, own)),
        )
        for stage, own, share in zip(line, devices, shares, strict=True)
    ]


def _precision(stage: StageConfig, device: Device) -> Precision:
    """A lower precision is a permission, which one of several possible devices may not take up."""
    if device.has(stage.precision):
        return stage.precision
    log.info("stage %r runs in fp32, since %s has no %s", stage.name, device, stage.precision)
    return "fp32"


def _needs_cores(stage: StageConfig, device: Device) -> bool:
    """A function is light as a rule, and would only take cores away from the model."""
    return device.kind == "cpu" and bool(stage.cores or not stage.python)


class _Line:
    """Wires the stages from first to last, and runs the sample as far as anything needs it."""

    def __init__(self, config: Config, whole: bool = False) -> None:
        self._config = config
        self._whole = whole
        self._sampler = Sampler(config.shapes, config.sample)
        self._wiring = Wiring()
        self._lab = Lab(config.load_timeout)
        self._values: dict[Source, Array] = {}

    def plan(self, divide: Divide, stages: Mapping[str, list[Placement]]) -> Plan:
        config = self._config
        with self._lab:
            for group in config.groups:
                offers = (
                    self._add_function(group[0])
                    if group[0].python
                    else self._add_model(group, divide)
                )
        first = config.model or next((s.model for s in config.line if s.model), "pipeline")
        results = self._wiring.results(config.outputs) or offers
        return self._wiring.plan(config.name or Path(first).stem, stages, results)

    @cached_property
    def _ops(self) -> tuple[UserOperator, ...]:
        paths = [str(path) for path in self._config.ops]
        try:
            return self._lab.call(trials.list_operators, paths) if paths else ()
        except ConfigError as error:
            raise ConfigError(f"`ops`: {error}") from error

    def _add_model(self, stages: Sequence[StageConfig], divide: Divide) -> list[Offer]:
        model = load_model(stages[0].model or self._config.model or "", ops=self._ops)
        feed = self._wiring.connect(stages[0], model.inputs)
        parts = divide(model, stages, partial(self._sample_at, feed))
        outputs = [(spec, spec.name if self._whole else name) for spec, name in model.outputs]
        return self._wiring.add(stages, parts, feed, outputs)

    def _add_function(self, stage: StageConfig) -> list[Offer]:
        """A function says nothing of its tensors, so it is called once to find out."""
        assert stage.python
        path, name = str(stage.python.path), stage.python.name
        try:
            needs = self._lab.call(python.parameters, path, name)
        except ConfigError as error:
            raise ConfigError(f"stage {stage.name!r}: {error}") from error
        inputs = [
            each for each, needed in needs.items() if needed or self._is_on_offer(stage, each)
        ]
        specs = []
        for each in inputs:
            offer = self._wiring.find(stage, each, only_input=len(inputs) == 1)
            spec = offer.spec if offer else self._sampler.spec(stage.inputs.get(each, each))
            specs.append(replace(spec, name=each))
        feed = self._wiring.connect(stage, specs)
        sample = self._sample_at(feed)
        try:
            results = self._lab.call(python.call, path, name, sample)
        except ConfigError as error:
            raise ConfigError(f"stage {stage.name!r} fails on the sample: {error}") from error
        self._values |= {Source(len(self._wiring.parts), n): a for n, a in results.items()}
        types = tuple(array.dtype for array in results.values())
        part = Part(path, inputs, list(results), function=name, types=types)
        outputs = [(TensorSpec.like(each, array), each) for each, array in results.items()]
        return self._wiring.add([stage], [part], feed, outputs)

    def _is_on_offer(self, stage: StageConfig, name: str) -> bool:
        found = self._wiring.find(stage, name, only_input=False)
        return bool(found) or name in stage.inputs or self._sampler.has(name)

    def _sample_at(self, feed: Mapping[str, Source]) -> dict[str, Array]:
        given = self._sampler.partial(list(self._wiring.inputs.values()))
        self._values |= {Source(None, name): array for name, array in given.items()}
        return {name: self._value(source) for name, source in feed.items()}

    def _value(self, source: Source) -> Array:
        if source not in self._values:
            assert source.stage is not None
            part, feed = self._wiring.parts[source.stage], self._wiring.feeds[source.stage]
            feeds = dict(zip(part.inputs, map(self._value, feed), strict=True))
            try:
                outputs, _ = self._lab.call(trials.run, part, any_cpu(), feeds)
            except ConfigError as error:
                raise ConfigError(f"a model fails on the sample: {error}") from error
            self._values |= {Source(source.stage, name): array for name, array in outputs.items()}
        return self._values[source]
