"""Compares a language model's answers with a plain loop over the unsplit model.

The answers are `generate`'s own, several at once. The loop is then fed each one's tokens, alone,
so both see the same past at every step, and a near tie does not part them.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, StageError
from stageline.common.generation import Question
from stageline.common.waiting import Wait
from stageline.pipeline.core.difference import difference
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.core.state import Decoder
from stageline.pipeline.generation.scheduler import CHUNK, Grouping
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.runtime.answers import generate
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.stages import load_stage
from stageline.pipeline.stages.stage import ArrayOutputs, Stage
from stageline.pipeline.stages.step import Step
from stageline.pipeline.tools.comparison import Comparison

_STEPS = 12  # tokens of each answer
_TRIES = 3  # to have answers meet in a batch, which is up to timing
_IN_A_BATCH = "a step in a batch"

log = logging.getLogger(__name__)


@dataclass
class _Answer:
    """A prompt, and all that the pipeline has made of it."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)  # for each token
    kinds: list[str] = field(default_factory=list)  # of the step that made it

    def keep(self, logits: Array, step: Step) -> None:
        if self.logits:
            self.kinds.append(_IN_A_BATCH if len(step.rows) > 1 else "a step alone")
        else:
            self.kinds.append("a prompt in chunks" if step.rows[0].past else "a prompt")
        self.logits.append(logits)


def compare_answers(
    engine: Engine, probe: ProbeProcess, whole: Plan, tolerance: float
) -> list[Comparison]:
    """The worst logits of each kind of step, and then the worst choice of a token.

    That is as far off as its logit lies below the largest. Two tokens can change places only if
    they are closer than twice the difference that the logits have shown.
    """
    log.info("generating")
    answers = _ask(engine)
    log.info("running the unsplit model")
    try:
        reference = probe.call(plain_loop, whole, [(a.prompt, a.tokens) for a in answers])
    except ConfigError as error:
        raise StageError(f"the unsplit model fails: {error}") from error
    errors, shortfalls = defaultdict[str, list[float]](list), []
    for each, expected in zip(answers, reference, strict=True):
        steps = zip(each.kinds, each.logits, each.tokens, expected, strict=True)
        for kind, logits, token, right in steps:
            errors[kind].append(difference(logits, right))
            levelled = right.copy()
            levelled[token] = right.max()
            shortfalls.append(difference(levelled, right))
    rows = [Comparison(None, None, "logits", max(errors[k]), tolerance, k) for k in sorted(errors)]
    tie = 2 * min(tolerance, max(map(max, errors.values())))
    return [
        *rows,
        Comparison(None, None, "tokens", max(shortfalls), tie, f"{len(answers)} answers"),
    ]


def _ask(engine: Engine) -> list[_Answer]:
    """One prompt of over a chunk, and enough of unequal lengths for two in every group."""
    decoder, settings = engine.plan.decoder, engine.config.generate
    assert decoder and settings
    grouping = Grouping.of(engine.plan.replica_counts, settings.max_sequences)
    context, random = settings.context(decoder), np.random.default_rng(0)
    steps = min(_STEPS, context // 2)
    lengths = [CHUNK + 9, *(2 + 3 * i for i in range(2 * grouping.lanes * grouping.groups))]
    prompts = [
        random.integers(decoder.vocabulary, size=1 + (length - 1) % (context - steps)).tolist()
        for length in lengths
    ]
    for _ in range(_TRIES if grouping.size > 1 else 1):
        answers = list(map(_Answer, prompts))
        with ExitStack() as stack:
            streams = []
            for each in answers:
                question = Question.of(each.prompt, steps, ignore_eos=True)
                tokens = generate(engine, question, Wait(engine.config.load_timeout), each.keep)
                streams.append(stack.enter_context(closing(tokens)))
            for each, tokens in zip(answers, streams, strict=True):
                each.tokens = [token.id for token in tokens]
        if any(_IN_A_BATCH in each.kinds for each in answers):
            break
    return answers


def plain_loop(whole: Plan, answers: Sequence[tuple[list[int], list[int]]]) -> list[list[Array]]:
    """For each prompt, the logits before each token of its answer. A `ProbeProcess` calls this."""
    with ExitStack() as stack:
        stages = [
            stack.enter_context(closing(load_stage(each.part, each.replicas[0])))
            for each in whole.stages
        ]
        return [list(_follow(whole, stages, prompt, tokens)) for prompt, tokens in answers]


def _follow(
    whole: Plan, stages: Sequence[Stage], prompt: list[int], answer: list[int]
) -> Iterator[Array]:
    decoder = whole.decoder
    assert decoder
    runs = [prompt, *([token] for token in answer[:-1])]
    # A bundle has only that branch of a merged decoder which may be right only token by token.
    if decoder.merged and not any(each.name == "use_cache_branch" for each in decoder.inputs):
        runs[:1] = ([token] for token in prompt)
    cache = {e.past: np.zeros((1, e.heads, 0, e.head_size), e.dtype) for e in decoder.cache}
    past = 0
    for tokens in runs:
        outputs = _run(whole, stages, cache | _inputs(decoder, past, tokens))
        cache = {each.past: outputs[each.present] for each in decoder.cache}
        if (past := past + len(tokens)) >= len(prompt):
            yield outputs[decoder.logits][0, -1].astype(np.float32)


def _inputs(decoder: Decoder, past: int, tokens: list[int]) -> dict[str, Array]:
    total = past + len(tokens)
    by_role = {"tokens": [tokens], "mask": [[1] * total], "positions": [list(range(past, total))]}
    inputs = {}
    for each in decoder.inputs:
        flag = np.full((1,) * each.rank, bool(past) or each.name != "use_cache_branch")
        inputs[each.name] = np.asarray(by_role.get(each.role, flag), each.dtype)
    return inputs


def _run(whole: Plan, stages: Sequence[Stage], feeds: Mapping[str, Array]) -> dict[str, Array]:
    tensors = {i: feeds[spec.name] for i, spec in enumerate(whole.inputs)}
    for planned, stage in zip(whole.stages, stages, strict=True):
        stage.run([tensors[each] for each in planned.reads], outputs := ArrayOutputs())
        tensors |= zip(planned.writes, outputs.arrays, strict=True)
    return {spec.name: tensors[t] for spec, t in zip(whole.outputs, whole.results, strict=True)}
