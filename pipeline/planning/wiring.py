"""Connects the parts of a pipeline, by giving a number to each tensor that travels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stageline.pipeline.config import StageConfig
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.planning.parts import Part, Parted
from stageline.proto.errors import ConfigError, suggest


class Source(NamedTuple):
    """Where a tensor comes from."""

    stage: int | None  # None: the caller
    name: str


@dataclass(frozen=True)
class Wiring:
    inputs: list[TensorSpec]
    outputs: list[tuple[TensorSpec, Source]]
    parts: list[Part]
    feeds: list[dict[str, Source]]  # for each part, the source of each of its inputs

    def numbers(self) -> dict[Source, int]:
        """The pipeline's inputs come first, then each stage's outputs."""
        sources = [Source(None, spec.name) for spec in self.inputs]
        sources += [Source(i, name) for i, part in enumerate(self.parts) for name in part.outputs]
        return {source: number for number, source in enumerate(sources)}

    def kept(self, stage: int) -> set[Source]:
        """What must outlast a stage: the request's inputs, and whatever is yet to be read."""
        wanted = {source for _, source in self.outputs}
        wanted.update(source for feed in self.feeds[stage:] for source in feed.values())
        earlier = {source for source in wanted if source.stage is not None and source.stage < stage}
        return earlier | {Source(None, spec.name) for spec in self.inputs}


def wire_cut(model: Parted) -> Wiring:
    """The parts of one model, in which a name means the same tensor everywhere."""
    writer = {name: i for i, part in enumerate(model.parts) for name in part.outputs}
    feeds = [{name: Source(writer.get(name), name) for name in part.inputs} for part in model.parts]
    outputs = [(spec, Source(writer[name], name)) for spec, name in model.outputs]
    return Wiring(model.inputs, outputs, model.parts, feeds)


Offer = tuple[TensorSpec, Source]


def wire_chain(
    stages: Sequence[StageConfig], models: Sequence[Parted], outputs: Mapping[str, str]
) -> Wiring:
    """Separate models, each in one part, joined by `inputs` or else by their names."""
    inputs: dict[str, TensorSpec] = {}
    offers: dict[str, dict[str, Offer]] = {}  # the outputs of the stages so far
    feeds = []
    for i, (stage, model) in enumerate(zip(stages, models, strict=True)):
        names = [spec.name for spec in model.inputs]
        for name in stage.inputs:
            if name not in names:
                raise ConfigError(
                    f"stage {stage.name!r}: its model has no input {name!r}; {suggest(name, names)}"
                )
        feed = {}
        for spec in model.inputs:
            offer = _find(stage, spec.name, len(names) == 1, offers)
            if offer is None:
                name = stage.inputs.get(spec.name, spec.name)
                offer = inputs.setdefault(name, replace(spec, name=name)), Source(None, name)
            given, feed[spec.name] = offer
            if given.dtype != spec.dtype or not spec.fits(given.shape):
                raise ConfigError(
                    f"stage {stage.name!r}: input {spec.name!r} must be {spec}, but would get "
                    f"{given.name!r}, which is {given}; wire it to another tensor with `inputs`"
                )
        feeds.append({name: feed[name] for name in model.parts[0].inputs})
        offers[stage.name] = {spec.name: (spec, Source(i, name)) for spec, name in model.outputs}

    results = [_result(name, wire, offers) for name, wire in outputs.items()]
    results = results or list(offers[stages[-1].name].values())
    return Wiring(list(inputs.values()), results, [model.parts[0] for model in models], feeds)


def _find(
    stage: StageConfig, name: str, only_input: bool, offers: Mapping[str, Mapping[str, Offer]]
) -> Offer | None:
    """The earlier output that feeds an input, or None if the caller does."""
    if name in stage.inputs:
        return _named_output(stage.inputs[name], offers, f"stage {stage.name!r}")
    latest_first = list(offers.values())[::-1]
    for offered in latest_first:
        if name in offered:
            return offered[name]
    if only_input and latest_first and len(latest_first[0]) == 1:
        return next(iter(latest_first[0].values()))
    return None


def _named_output(wire: str, offers: Mapping[str, Mapping[str, Offer]], user: str) -> Offer | None:
    stage, dot, name = wire.partition(".")
    if not dot or stage not in offers:
        return None
    if name not in offers[stage]:
        raise ConfigError(
            f"{user}: stage {stage!r} has no output {name!r}; {suggest(name, offers[stage])}"
        )
    return offers[stage][name]


def _result(name: str, wire: str, offers: Mapping[str, Mapping[str, Offer]]) -> Offer:
    offer = _named_output(wire, offers, f"outputs.{name}")
    if offer is None:
        known = [f"{stage}.{output}" for stage in offers for output in offers[stage]]
        raise ConfigError(f"outputs.{name}: {wire!r} is not STAGE.OUTPUT; {suggest(wire, known)}")
    return replace(offer[0], name=name), offer[1]
