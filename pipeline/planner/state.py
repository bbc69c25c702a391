"""Pairs the inputs that `state.tensors` names with their outputs, as a Plan is put together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from stageline.common.arrays import STRINGS, Array, Shape
from stageline.common.errors import ConfigError, suggest
from stageline.pipeline.config.keys import Config, StageConfig
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.core.state import StateTensor
from stageline.pipeline.planner.model import LazyModel
from stageline.pipeline.planner.sample import Sampler
from stageline.pipeline.planner.start import Pair, Shapes, Trials, find_starts
from stageline.pipeline.planner.wiring import Offer, Source, Wiring
from stageline.pipeline.probe.tasks import Arrays

_KEY = "state.tensors"


class StateFinder:
    """The state that the stages so far read. Without `state` there is none."""

    def __init__(self, config: Config, wiring: Wiring) -> None:
        self._config, self._wiring = config, wiring
        self._tensors: dict[str, StateTensor] = {}  # by input; their outputs get names at the end
        self._written: dict[str, Offer] = {}  # by input, where a reader has the output
        self._choices: dict[str, list[str]] = {}  # by input: its readers' outputs

    @property
    def given(self) -> list[TensorSpec]:
        """The pipeline's ordinary inputs so far."""
        return [spec for name, spec in self._wiring.inputs.items() if not self._config.keeps(name)]

    def with_zeros(
        self, given: Mapping[str, Array], more: Iterable[StateTensor] = ()
    ) -> dict[str, Array]:
        return {**given, **{t.input: t.zeros(given) for t in (*self._tensors.values(), *more)}}

    def pairs(
        self, stages: Sequence[StageConfig], feed: Mapping[str, Source], outputs: Iterable[str]
    ) -> dict[str, str]:
        """Those inputs of a model or function that its own outputs feed, by its own names."""
        prefixes = [f"{stage.name}." for stage in stages]
        own = {prefix + name: name for name in outputs for prefix in ("", *prefixes)}
        return {name: own[wire] for name in feed if (wire := self._wire(feed[name])) in own}

    def start_model(
        self,
        stages: Sequence[StageConfig],
        feed: Mapping[str, Source],
        model: LazyModel,
        sample: Callable[[Mapping[str, Source], Iterable[StateTensor], bool], Arrays],
        run: Callable[[Arrays], Mapping[str, Shape]],
    ) -> None:
        """Settle the first shapes of the state that a model is the first to read.

        `sample` gives a feed's values, with these further zeros and perhaps with twice the rows.
        `run` takes them through the whole model, and gives the shapes of its outputs.
        """
        own, pairs = {spec.name: spec for spec, _ in model.outputs}, []
        names = self.pairs(stages, feed, own)
        written = {feed[name].name: own[output] for name, output in names.items()}
        for spec in self._new(feed):
            if output := written.get(spec.name):
                _check_alike(spec, output)
            elif not self._is_written_elsewhere(spec.name, stages):
                raise self._no_output(spec.name, own)
            pairs.append(Pair(self._with_shape(spec), output))

        computed = [spec for spec in model.inputs if feed[spec.name].stage is not None]

        def sizes(doubled: bool) -> dict[str, int]:
            first = next(({"": Source(None, s.name)} for s in self.given if s.shape), {})
            values = sample({spec.name: feed[spec.name] for spec in computed} | first, (), doubled)
            axes = (zip(s.shape or (), values[s.name].shape, strict=False) for s in computed)
            rows = len(values[""]) if first else 1
            return {"": rows} | {str(name): size for each in axes for name, size in each}

        def trial(tensors: Iterable[StateTensor], doubled: bool) -> Shapes:
            after = run(before := sample(feed, tensors, doubled))
            return {feed[n].name: (before[n].shape, after[names[n]]) for n in names}

        starts = find_starts(pairs, self.given, computed, Trials(trial, sizes))
        self._tensors |= {each.input: each for each in starts}

    def start_function(self, feed: Mapping[str, Source], sampler: Sampler) -> None:
        """A function declares no shapes, so its state starts in the shape that it is given."""
        for spec in self._new(feed):
            shape = self._with_shape(spec).shape or ()
            if None in shape:
                shape = sampler.value(spec.name).shape
            start = tuple(size for size in shape if isinstance(size, int))
            self._tensors[spec.name] = StateTensor(spec.name, "", spec.dtype.name, start)

    def note_outputs(
        self, stages: Sequence[StageConfig], feed: Mapping[str, Source], offers: Sequence[Offer]
    ) -> None:
        """Of the model or function that has just been added."""
        own = {offer.spec.name: offer for offer in offers}
        for name, output in self.pairs(stages, feed, own).items():
            if self._written.setdefault(feed[name].name, own[output]) != own[output]:
                raise ConfigError(
                    f"{_KEY}: two stages read {feed[name].name!r} and write {output!r}; give each "
                    f"a state of its own with `inputs`, and name its output as STAGE.{output}"
                )
            self._wiring.state_outputs.add(own[output].source)
        for source in filter(self._wire, feed.values()):
            self._choices.setdefault(source.name, []).extend(own)

    def finish(self, results: Sequence[Offer]) -> tuple[list[Offer], tuple[StateTensor, ...]]:
        """The results with all of the state's outputs among them, and the state."""
        if not self._config.state:
            return list(results), ()
        self._check_patterns(self._config.state.tensors)
        fed: dict[Source, str] = {}
        results, state = list(results), []
        for name, tensor in self._tensors.items():
            offer = self._output_for(name)
            if fed.setdefault(offer.source, name) != name:
                raise ConfigError(
                    f"{_KEY}: {offer.spec.name!r} would feed both {fed[offer.source]!r} and "
                    f"{name!r}; give each input an output of its own"
                )
            state.append(replace(tensor, output=self._among(results, offer)))
        if len(results) == len(state):
            raise ConfigError(
                f"{_KEY}: every output is state, so requests would get nothing back; add another "
                "output, or leave one out"
            )
        return results, tuple(state)

    def _new(self, feed: Mapping[str, Source]) -> list[TensorSpec]:
        """The state in it that no earlier stage reads."""
        names = dict.fromkeys(source.name for source in feed.values() if self._wire(source))
        specs = [self._wiring.inputs[name] for name in names if name not in self._tensors]
        if text := [spec.name for spec in specs if spec.dtype in STRINGS]:
            raise ConfigError(
                f"{_KEY}: {text[0]!r} holds text or bytes, but state has to be numbers"
            )
        if specs and not self.given:
            raise ConfigError(
                f"{_KEY}: every input is state, so requests would have nothing to give; leave "
                f"one out, such as {specs[0].name!r}"
            )
        return specs

    def _is_written_elsewhere(self, name: str, stages: Sequence[StageConfig]) -> bool:
        """Whether its output is said to be another stage's."""
        others = {stage.name for stage in self._config.line} - {stage.name for stage in stages}
        return self._wire(Source(None, name)).partition(".")[0] in others

    def _with_shape(self, spec: TensorSpec) -> TensorSpec:
        if (shape := self._config.shapes.get(spec.name)) is None:
            return spec
        if not spec.fits(shape):
            raise ConfigError(f"shapes: input {spec.name!r} must be {spec}, not {list(shape)}")
        return replace(spec, shape=shape)

    def _no_output(self, name: str, choices: Iterable[str]) -> ConfigError:
        wire = self._wire(Source(None, name))
        return ConfigError(
            f"{_KEY}: {wire!r} is neither an output of the stage that reads {name!r} nor "
            f"STAGE.OUTPUT; {suggest(wire, choices)}"
        )

    def _wire(self, source: Source) -> str:
        """What is to feed it, if it is state."""
        state = self._config.state
        return state.output_for(source.name) if state and source.stage is None else ""

    def _output_for(self, name: str) -> Offer:
        wire = self._wire(Source(None, name))
        if not (offer := self._written.get(name) or self._wiring.named_output(wire, _KEY)):
            raise self._no_output(name, self._choices[name])
        _check_alike(self._wiring.inputs[name], offer.spec)
        return offer

    def _among(self, results: list[Offer], offer: Offer) -> str:
        """Its name in `results`, to which it is added if need be."""
        if names := [each.spec.name for each in results if each.source == offer.source]:
            if self._config.outputs:
                raise ConfigError(
                    f"outputs.{names[0]}: {offer.spec.name!r} is state, which stays in the "
                    "pipeline; remove this, or have the stage return a copy under another name"
                )
            return names[0]
        name = f"{offer.spec.name}@state"
        while any(each.spec.name == name for each in results):
            name += "'"
        results.append(Offer(replace(offer.spec, name=name), offer.source))
        return name

    def _check_patterns(self, patterns: Iterable[str]) -> None:
        assert self._config.state
        used = {self._config.state.pattern_for(name) for name in self._tensors}
        for pattern in patterns:
            if pattern not in used:
                others = [spec.name for spec in self.given]
                raise ConfigError(
                    f"{_KEY}: {pattern!r} matches no {'other ' * bool(self._tensors)}input of the "
                    f"pipeline; {suggest(pattern, others)}"
                )


def _check_alike(spec: TensorSpec, output: TensorSpec) -> None:
    if spec.dtype != output.dtype or not spec.fits(output.shape):
        raise ConfigError(
            f"{_KEY}: the input {spec.name!r} is {spec}, but {output.name!r} is {output}; pair it "
            "with an output of its own type and rank"
        )
