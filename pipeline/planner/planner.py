"""From a `Config` to a `Plan`.

Every start places the stages, calls Python stages, reads a tokenizer's files and wires the parts,
so it sees any change to those. What takes ONNX is remembered, each step by all that goes into it.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from stageline.common.arrays import Shape, type_of
from stageline.common.errors import ConfigError, InputError
from stageline.pipeline.bundle.artifact import with_imports
from stageline.pipeline.bundle.manifest import unpack
from stageline.pipeline.config.keys import Config, GenerateConfig, StageConfig
from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.fingerprint import SourceFile
from stageline.pipeline.core.memo import remember
from stageline.pipeline.core.plain import to_plain
from stageline.pipeline.core.plan import Part, Plan, TensorSpec, UserOperator
from stageline.pipeline.core.state import StateTensor
from stageline.pipeline.planner.language import check_context, describe_decoder
from stageline.pipeline.planner.model import LazyModel
from stageline.pipeline.planner.placing import Placed, place, place_present
from stageline.pipeline.planner.sample import Sampler
from stageline.pipeline.planner.state import StateFinder
from stageline.pipeline.planner.wiring import Offer, Source, Wiring
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.probe.trace import Tracer
from stageline.pipeline.stages import python


def make_plan(config: Config, folder: Path, line: Sequence[Placed] | None = None) -> Plan:
    """Its files are written into `folder`. Without a `line`, it has its machines to itself."""
    if config.workers or config.cluster:
        _check_secrets_stay(config)
    return _plan(config, line or place(config), folder)


def make_parts(config: Config, folder: Path) -> Plan:
    """Like `make_plan`, for a machine that may not be this one. Stages may have no replicas."""
    _check_secrets_stay(config)
    return _plan(config, place_present(config), folder)


def _check_secrets_stay(config: Config) -> None:
    """Python that leaves this machine takes the data of its packages along."""
    secrets = {path.resolve() for path in config.secrets}
    for script in () if config.bundle else filter(Path.is_file, config.scripts):
        if taken := secrets & {path.resolve() for path in with_imports(script)}:
            raise ConfigError(
                f"{min(taken)} is secret, but lies in a package that travels with {script.name}; "
                "move it out"
            )


def _plan(config: Config, line: Sequence[Placed], folder: Path) -> Plan:
    plan = unpack(config.bundle, folder) if config.bundle else _Builder(config, line, folder).plan()
    if plan.decoder and config.generate:  # over a bundle, `max_context` may have changed
        check_context(plan.decoder, config.generate)
    stages = (
        replace(stage, replicas=own.replicas, timeout=own.config.timeout, memory=own.memory)
        for stage, own in zip(plan.stages, line, strict=True)
    )
    plan = replace(plan, name=config.name or plan.name, stages=tuple(stages))
    plan = replace(plan, outputs=tuple(_as_promised(plan)))
    others = [SourceFile(path) for path in (config.weights, *config.scripts) if path]
    plan = _with_remembered_weights(plan, config, folder / "weights")
    return replace(plan, origin=(*plan.origin, *(file.stamp for file in others)))


def _as_promised(plan: Plan) -> Iterator[TensorSpec]:
    """Its outputs. A function need not keep to the ranks that it gave for the sample."""
    free = {tensor for stage in plan.stages if stage.part.function for tensor in stage.writes}
    for spec, tensor in zip(plan.outputs, plan.results, strict=True):
        yield replace(spec, shape=None) if tensor in free else spec


def make_reference(config: Config, folder: Path) -> Plan:
    """The same computation on the CPU, with every model whole, if possible in its original file.

    A bundle has no such file, so there the stages stay as they are.
    """
    plan = unpack(config.bundle, folder) if config.bundle else _Builder(config, [], folder).plan()
    stages = tuple(replace(stage, replicas=[any_cpu()]) for stage in plan.stages)
    return _with_weights(replace(plan, stages=stages), config, folder / "weights")


def _with_weights(plan: Plan, config: Config, folder: Path) -> Plan:
    if config.weights is None:
        return plan
    from stageline.pipeline.planner.params import replace_weights  # it brings ONNX in

    try:
        return replace_weights(plan, config, config.weights, folder)
    except InputError as error:
        raise ConfigError(f"`weights`: {error}") from error


def _with_remembered_weights(plan: Plan, config: Config, folder: Path) -> Plan:
    """For a plan whose parts have been cut, so that `Part.files` are all of their files."""
    if config.weights is None:
        return plan

    def write() -> dict[int, str]:
        paths = (Path(stage.part.path) for stage in _with_weights(plan, config, folder).stages)
        return {i: path.name for i, path in enumerate(paths) if path.parent == folder}

    stages = list(plan.stages)
    key = "weights", config.groups, [(stage.part.inputs, len(stage.part.files)) for stage in stages]
    sources = [config.weights, *(file for stage in stages for file in stage.part.files)]
    for i, name in remember(key, write, [*map(SourceFile, sources)], folder).items():
        stages[i] = replace(stages[i], part=replace(stages[i].part, path=str(folder / name)))
    return replace(plan, stages=tuple(stages))


class _Builder:
    """A Plan under construction, from the first stage on. The sample runs only as needed."""

    def __init__(self, config: Config, line: Sequence[Placed], folder: Path) -> None:
        """Without a `line` of stages to cut them for, the models stay whole."""
        self._config, self._line, self._folder = config, line, folder
        self._whole = not line
        self._sampler = Sampler.of(config)
        self._wiring = Wiring(config.keeps)
        self._state = StateFinder(config, self._wiring)
        self._probe = ProbeProcess(config.load_timeout)
        self._tracer = Tracer(self._probe)
        self._models: list[LazyModel] = []

    def plan(self) -> Plan:
        config = self._config
        with self._probe:
            if config.generate:
                return self._plan_decoder(config.generate)
            for group in config.groups:
                offers = self._add_function(group[0]) if group[0].python else self._add_model(group)
        results, state = self._state.finish(self._wiring.results(config.outputs) or offers)
        return replace(self._finish(results), state=state)

    def _plan_decoder(self, generate: GenerateConfig) -> Plan:
        stages, model = self._config.line, self._open(self._config.model or "")
        decoder, text = describe_decoder(model.decoder(), model.source, generate)
        if self._whole:
            inputs, outputs, parts = model.inputs, model.outputs, [model.whole(self._folder)]
        else:
            line, folder = self._places(stages)
            decoder, inputs, outputs, parts = model.cut_decoder(line, decoder, self._config, folder)
        offers = self._wiring.add(stages, parts, self._wiring.connect(stages[0], inputs), outputs)
        return replace(self._finish(offers), decoder=decoder, text=text)

    def _finish(self, results: Sequence[Offer]) -> Plan:
        config = self._config
        names = [
            stage.name for stage in ([g[0] for g in config.groups] if self._whole else config.line)
        ]
        plan = self._wiring.plan(config.pipeline_name, names, results)
        return replace(plan, origin=tuple(model.stamps for model in self._models))

    def _open(self, source: str, settable: Iterable[str] = ()) -> LazyModel:
        self._models.append(LazyModel(source, self._ops, tuple(sorted(settable))))
        return self._models[-1]

    @cached_property
    def _ops(self) -> tuple[UserOperator, ...]:
        paths = [str(path) for path in self._config.ops]
        try:
            return self._probe.call(tasks.list_operators, paths) if paths else ()
        except ConfigError as error:
            raise ConfigError(f"`ops`: {error}") from error

    def _add_model(self, stages: Sequence[StageConfig]) -> list[Offer]:
        settable = {*self._sampler.names, *stages[0].inputs}
        model = self._open(stages[0].model or self._config.model or "", settable)
        feed = self._wiring.connect(stages[0], model.inputs)
        self._state.start_model(stages, feed, model, self._sample_at, partial(self._try, model))
        if self._whole:
            outputs = [(spec, spec.name) for spec, _ in model.outputs]
            return self._add(stages, [model.whole(self._folder)], feed, outputs)
        line, folder = self._places(stages)
        state = self._state.pairs(stages, feed, [spec.name for spec, _ in model.outputs])
        parts = model.cut(line, partial(self._sample_at, feed), state, folder)
        return self._add(stages, parts, feed, model.outputs)

    def _places(self, stages: Sequence[StageConfig]) -> tuple[Sequence[Placed], Path]:
        """Where one model's stages run, and the folder for their files."""
        first = [each.config.name for each in self._line].index(stages[0].name)
        return self._line[first : first + len(stages)], self._folder / str(first)

    def _add(
        self,
        stages: Sequence[StageConfig],
        parts: Sequence[Part],
        feed: Mapping[str, Source],
        outputs: Sequence[tuple[TensorSpec, str]],
    ) -> list[Offer]:
        offers = self._wiring.add(stages, parts, feed, outputs)
        self._state.note_outputs(stages, feed, offers)
        return offers

    def _try(self, model: LazyModel, inputs: Arrays) -> dict[str, Shape]:
        """The shapes of the whole model's outputs."""

        def run() -> dict[str, Shape]:
            with tempfile.TemporaryDirectory() as folder:
                part = model.whole(Path(folder))
                outputs, _ = self._probe.run(tasks.run, part, any_cpu(), inputs)
            return {name: array.shape for name, array in outputs.items()}

        # A user's operator is code that may change unseen.
        return run() if self._ops else model.remember(("trial", inputs), run)

    def _add_function(self, stage: StageConfig) -> list[Offer]:
        """A function says nothing of its tensors, so it is called once to find out."""
        assert stage.python
        path, name = stage.python
        part = Part(
            str(path),
            [],
            [],
            function=name,
            params=json.dumps(to_plain(stage.params)) if stage.params else "",
        )
        try:
            needs = self._probe.call(python.parameters, part)
        except ConfigError as error:
            raise ConfigError(f"stage {stage.name!r}: {error}") from error
        inputs = [
            each for each, needed in needs.items() if needed or self._is_on_offer(stage, each)
        ]
        specs = []
        for each in inputs:
            offer = self._wiring.find(stage, each, inputs)
            spec = offer.spec if offer else self._sampler.spec(stage.inputs.get(each, each))
            optional = not (needs[each] or self._config.keeps(stage.inputs.get(each, each)))
            specs.append(TensorSpec(each, spec.dtype, spec.shape, optional))
        feed = self._wiring.connect(stage, specs)
        self._state.start_function(feed, self._sampler)
        sample = self._sample_at(feed)
        try:
            results = self._probe.call(python.call, part, sample)
        except ConfigError as error:
            raise ConfigError(f"stage {stage.name!r} fails on the sample: {error}") from error
        self._tracer.tensors |= {Source(len(self._wiring.parts), n): a for n, a in results.items()}
        types, script = tuple(map(type_of, results.values())), path.read_bytes()
        part = replace(part, inputs=inputs, outputs=list(results), script=script, types=types)
        outputs = [(TensorSpec.like(each, array), each) for each, array in results.items()]
        return self._add([stage], [part], feed, outputs)

    def _is_on_offer(self, stage: StageConfig, name: str) -> bool:
        found = self._wiring.find(stage, name)
        return (
            bool(found)
            or name in stage.inputs
            or self._config.keeps(name)
            or name in self._sampler.names
        )

    def _sample_at(
        self, feed: Mapping[str, Source], state: Iterable[StateTensor] = (), doubled: bool = False
    ) -> Arrays:
        given, tracer = self._sampler.partial(self._state.given), self._tracer
        if doubled:
            rows = next((array.shape[:1] for array in given.values() if array.ndim), None)
            given |= {n: np.concatenate([a, a]) for n, a in given.items() if a.shape[:1] == rows}
            tracer = Tracer(self._probe)
        given = self._state.with_zeros(given, state)
        tracer.tensors |= {Source(None, name): array for name, array in given.items()}
        self._compute(tracer, feed.values())
        return {name: tracer.tensors[source] for name, source in feed.items()}

    def _compute(self, tracer: Tracer, sources: Iterable[Source]) -> None:
        for source in sources:
            if source.stage is None or source in tracer.tensors:
                continue
            part, reads = self._wiring.parts[source.stage], self._wiring.feeds[source.stage]
            self._compute(tracer, reads)
            writes = [Source(source.stage, name) for name in part.outputs]
            try:
                tracer.run(tasks.run, part, any_cpu(), reads, writes)
            except ConfigError as error:
                raise ConfigError(f"a model fails on the sample: {error}") from error
