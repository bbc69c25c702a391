"""What `plan` lays out: a model that takes requests, or a language model that writes answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stageline.common.arrays import Shape
from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.graph.decoder import find_decoder, fitted
from stageline.pipeline.graph.decoding import for_decoding
from stageline.pipeline.graph.model import Model, load_model
from stageline.pipeline.partition.kept import Kept, find_cache
from stageline.pipeline.partition.layouts import Goal
from stageline.pipeline.planner.language import describe_decoder
from stageline.pipeline.planner.sample import Sampler, decoding_step
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.tools.workload import Answers, Requests, Workload

_PROMPT_TOKENS, _ANSWER_TOKENS = 8, 32  # as in `bench`, one to four, but short enough for turns


class Sizes(NamedTuple):
    """What the user has said of the work to come."""

    shapes: Mapping[str, Shape]
    sample_file: Path | None
    generate: Mapping[str, int]  # keys of that section


class Subject(NamedTuple):
    """A model as it will be cut, and the work on which its layouts are measured."""

    model: Model
    sample: Arrays  # for one run
    keys: Mapping[str, Any]  # that the configurations of all its layouts share
    results: int = 1  # of one run: a request's, or a token for each sequence of a group
    cache: Sequence[Kept] = ()
    answers: Answers | None = None

    def workload(self, batch: int) -> Workload:
        return self.answers or Requests(self.sample, batch)


def read_subject(source: str, sizes: Sizes, workers: int, goal: Goal) -> Subject:
    """Whoever gives a decoder's inputs means to drive it by hand, like any other model."""
    model, by_hand = load_model(source), sizes.shapes or sizes.sample_file
    if sizes.generate and by_hand:
        raise ConfigError(
            "--max-context and --max-sequences are for `generate`, which makes the model's inputs "
            "itself; remove them, or --shape and --sample"
        )
    if sizes.generate or (not by_hand and _is_decoder(model)):
        return _generating(model, sizes.generate, workers, goal)
    sample = Sampler(sizes.shapes, sizes.sample_file).whole(model.inputs)
    if sizes.sample_file:
        return Subject(model, sample, {"model": source, "sample": str(sizes.sample_file)})
    shapes = {name: list(array.shape) for name, array in sample.items()}
    return Subject(model, sample, {"model": source, "shapes": shapes})


def _is_decoder(model: Model) -> bool:
    try:
        find_decoder(model)
    except ConfigError:
        return False
    return True


def _generating(model: Model, limits: Mapping[str, int], workers: int, goal: Goal) -> Subject:
    keys = {"model": model.source, "generate": dict(limits)}
    generate = configure(keys | {"devices": ["cpu"]}).generate
    assert generate
    decoder, _ = describe_decoder(find_decoder(model), model.source, generate)
    model = for_decoding(model, decoder)
    decoder, context = fitted(decoder, model), generate.context(decoder)
    at_once = {"max_sequences": generate.max_sequences if goal == "throughput" else 1}
    measured = {"generate": {**limits, **at_once}, "devices": ["cpu"] * workers}
    step = decoding_step(decoder, configure(keys | measured))
    prompt = max(1, min(_PROMPT_TOKENS, context // 4))
    return Subject(
        model,
        step,
        keys,
        len(step[decoder.cache[0].past]),
        find_cache(model.graph, decoder, context * generate.max_sequences),
        Answers(generate.max_sequences, prompt, min(_ANSWER_TOKENS, context - prompt)),
    )
