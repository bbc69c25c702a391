"""Connects the parts of a pipeline, by giving a number to each tensor that travels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stageline.common.errors import ConfigError, suggest
from stageline.pipeline.config.keys import StageConfig
from stageline.pipeline.core.plan import Part, Plan, StagePlan, TensorSpec


class Source(NamedTuple):
    """The origin of a tensor."""

    stage: int | None  # None: the caller
    name: str


class Offer(NamedTuple):
    """A tensor that later stages can read."""

    spec: TensorSpec
    source: Source


class _Guess(NamedTuple):
    """An input that takes the previous stage's output, though it has another name."""

    stage: str
    name: str
    wire: str  # as `inputs` would say it
    source: Source


def _fallback(spec: TensorSpec) -> object:
    """An input may be left out only if all of its readers do the same then."""
    return spec.optional, spec.default


class Wiring:
    """The connections so far. For each model or function, call `connect` and then `add`."""

    def __init__(self, is_state: Callable[[str], bool] = lambda _: False) -> None:
        """`is_state` tells by its name whether an input of the pipeline is state."""
        self._is_state = is_state
        self.inputs: dict[str, TensorSpec] = {}
        self.parts: list[Part] = []
        self.feeds: list[list[Source]] = []  # for each part, the source of each of its inputs
        self._offers: dict[str, dict[str, Offer]] = {}  # the outputs so far, by stage
        self._guesses: list[_Guess] = []
        self._named: set[Source] = set()  # the tensors that something asks for by name
        self.state_outputs: set[Source] = set()

    def find(self, stage: StageConfig, name: str, inputs: Sequence[str] = ()) -> Offer | None:
        """What feeds one of the stage's `inputs`, or None if a new input of the pipeline is to."""
        wire = stage.inputs.get(name)
        latest_first = list(self._offers.values())[::-1]
        if wire is not None:
            offers = [self.named_output(wire, f"stage {stage.name!r}")]
            if not offers[0] and wire not in self.inputs:
                self._check_not_misspelt(wire, stage)
        else:
            offers = [offered.get(name) for offered in latest_first]
            previous = latest_first[0].values() if latest_first else ()
            ordinary = [each for each in previous if each.source not in self.state_outputs]
            needs = [each for each in inputs if not self._is_state(stage.inputs.get(each, each))]
            if len(ordinary) == 1 and needs == [name]:
                offers += ordinary
        if known := self.inputs.get(wire or name):
            offers.append(Offer(known, Source(None, known.name)))
        return next(filter(None, offers), None)

    def connect(self, stage: StageConfig, specs: Sequence[TensorSpec]) -> dict[str, Source]:
        names = [spec.name for spec in specs]
        for name in stage.inputs:
            if name not in names:
                raise ConfigError(
                    f"stage {stage.name!r} has no input {name!r}; {suggest(name, names)}"
                )
        feed, needed = {}, [spec.name for spec in specs if not spec.default]
        for spec in specs:
            offer = self.find(stage, spec.name, needed)
            if offer is None:
                name = stage.inputs.get(spec.name, spec.name)
                self.inputs[name] = replace(spec, name=name)
                offer = Offer(self.inputs[name], Source(None, name))
            if offer.source.stage is None and _fallback(offer.spec) != _fallback(spec):
                self.inputs[offer.spec.name] = replace(offer.spec, optional=False, default=b"")
            if offer.spec.dtype != spec.dtype or not spec.fits(offer.spec.shape):
                raise ConfigError(
                    f"stage {stage.name!r}: input {spec.name!r} must be {spec}, but would get "
                    f"{offer.spec.name!r}, which is {offer.spec}; change that, or wire it to "
                    "another tensor with `inputs`"
                )
            if spec.name in stage.inputs or spec.name == offer.spec.name:
                self._named.add(offer.source)
            else:
                wire = f"{[*self._offers][-1]}.{offer.spec.name}"
                self._guesses.append(_Guess(stage.name, spec.name, wire, offer.source))
            feed[spec.name] = offer.source
        return feed

    def add(
        self,
        stages: Sequence[StageConfig],
        parts: Sequence[Part],
        feed: Mapping[str, Source],
        outputs: Sequence[tuple[TensorSpec, str]],
    ) -> list[Offer]:
        """Among `parts` a name means one tensor. Later stages see `outputs`, as of any `stages`."""
        sources = dict(feed)
        for part in parts:
            self.feeds.append([sources[name] for name in part.inputs])
            sources |= {name: Source(len(self.parts), name) for name in part.outputs}
            self.parts.append(part)
        offers = [Offer(spec, sources[name]) for spec, name in outputs]
        for stage in stages:
            self._offers[stage.name] = {offer.spec.name: offer for offer in offers}
        return offers

    def results(self, outputs: Mapping[str, str]) -> list[Offer]:
        results = []
        for name, wire in outputs.items():
            offer = self.named_output(wire, f"outputs.{name}")
            if offer is None:
                known = [f"{stage}.{each}" for stage, own in self._offers.items() for each in own]
                raise ConfigError(
                    f"outputs.{name}: {wire!r} is not STAGE.OUTPUT; {suggest(wire, known)}"
                )
            self._named.add(offer.source)
            results.append(Offer(replace(offer.spec, name=name), offer.source))
        return results

    def plan(self, name: str, stages: Sequence[str], results: Sequence[Offer]) -> Plan:
        """With no replicas yet. The inputs are numbered first, then each stage's outputs."""
        self._check_guesses()
        sources = [Source(None, each) for each in self.inputs]
        sources += [Source(i, each) for i, part in enumerate(self.parts) for each in part.outputs]
        number = {source: i for i, source in enumerate(sources)}
        plans = []
        for i, stage in enumerate(stages):
            writes = (Source(i, each) for each in self.parts[i].outputs)
            reads, made = ([number[s] for s in own] for own in (self.feeds[i], writes))
            plans.append(StagePlan(stage, self.parts[i], [], reads, made))
        return Plan(
            name=name,
            inputs=tuple(self.inputs.values()),
            outputs=tuple(offer.spec for offer in results),
            results=tuple(number[offer.source] for offer in results),
            stages=tuple(plans),
        )

    def _check_guesses(self) -> None:
        """An output that has another use may end a branch, and the next stage may start one."""
        for stage, name, wire, source in self._guesses:
            if name in self.inputs and source in self._named:
                raise ConfigError(
                    f"stage {stage!r}: input {name!r} could mean the pipeline's input or {wire!r}; "
                    f"give the stage `inputs: {{{name}: {name}}}` or `inputs: {{{name}: {wire}}}`"
                )

    def _check_not_misspelt(self, wire: str, user: StageConfig) -> None:
        """An input's name may have a dot, but one that ends in an output's name is a mistake."""
        stage, _, name = wire.partition(".")
        if meant := [f"{each}.{name}" for each, own in self._offers.items() if name in own]:
            raise ConfigError(
                f"stage {user.name!r}: `inputs` has {wire!r}, but {stage!r} is no earlier stage; "
                f"{suggest(wire, meant)}"
            )

    def named_output(self, wire: str, user: str) -> Offer | None:
        stage, dot, name = wire.partition(".")
        if not dot or stage not in self._offers:
            return None
        offered = self._offers[stage]
        if name not in offered:
            raise ConfigError(
                f"{user}: stage {stage!r} has no output {name!r}; {suggest(name, offered)}"
            )
        return offered[name]
