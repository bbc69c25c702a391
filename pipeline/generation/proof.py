"""Finds out, on the stages themselves, which shapes of steps give a model's right logits.

Decoders differ in how they want their pasts padded, and the wrong way raises no error.
"""

import logging
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, StageError
from stageline.pipeline.core.state import Decoder
from stageline.pipeline.generation.scheduler import Shaping
from stageline.pipeline.stages.step import Action, Row, Step

RunStep = Callable[[Step], Array]  # it returns the logits, or raises StageError

_SHORT, _LONG = 3, 20  # tokens; far apart, so that wrong padding outweighs any rounding
_STEPS = 2  # the second shows where the first one's keys went
_CHUNK_TOLERANCE = 3  # times the rounding, as a prompt and a step use different kernels
_MAX_ROUNDING = 0.01  # the most rounding that cannot hide wrong positions
_WIDE_BUCKET = 256  # tokens, where attention goes only as far as each row's own length

log = logging.getLogger(__name__)


def prove(decoder: Decoder, wanted: Shaping, places: int, run: RunStep) -> Shaping:
    """As much of `wanted` as is right. Raises ConfigError if nothing is."""
    if wanted.bucket > 1 and all(each.in_place for each in decoder.cache):
        wanted = wanted._replace(bucket=_WIDE_BUCKET)
    random = np.random.default_rng(0)
    lengths = [min(length, wanted.context) for length in (_LONG, _SHORT)][:places]
    prompts = [random.integers(decoder.vocabulary, size=each).tolist() for each in lengths]

    def differs(shaping: Shaping, steps: int, right: Array, tolerance: float) -> str:
        try:
            logits = _logits(run, shaping, prompts, steps)
        except StageError as failure:
            return f"it fails: {failure}"
        error = np.abs(logits - right).max() / np.abs(right).max()
        return "" if error <= tolerance else f"its logits differ by {error:.1%}"

    alone = Shaping(wanted.context, chunk=1 if decoder.merged else _LONG, batched=False)
    right = _logits(run, alone, prompts, steps=_STEPS)
    if not np.isfinite(right).all() or not np.ptp(right):
        raise ConfigError("the model's logits are all equal, or not numbers; export it again")
    chunked = alone._replace(chunk=_LONG // 3)
    if problem := differs(chunked, 0, right, _CHUNK_TOLERANCE * decoder.rounding):
        if not decoder.merged:
            raise ConfigError(
                f"the model is not the same with its cache as without ({problem}); export it "
                "again, as a causal decoder with past keys and values"
            )
        log.warning("prompts run token by token, since with a past and several, %s", problem)
        wanted = wanted._replace(chunk=1)
    problem = differs(wanted._replace(chunk=alone.chunk), _STEPS, right, decoder.rounding)
    if problem := problem or _why_unproven(decoder):
        log.warning("each sequence runs alone, since in a batch of unequal ones %s", problem)
        wanted = wanted._replace(batched=False, bucket=1)
    for place in range(len(prompts)):
        run(Step(Action.FREE, [Row(place, _LONG)]))
    return wanted


def _why_unproven(decoder: Decoder) -> str:
    """Why logits that agree would still not prove a batch right, or "" if they would."""
    told = any(each.role == "positions" for each in decoder.inputs)
    if decoder.padding == "left" and not told and decoder.rounding > _MAX_ROUNDING:
        return "it has no `position_ids`, and rounds too coarsely to show whether it needs them"
    return ""


def _logits(run: RunStep, shaping: Shaping, prompts: list[list[int]], steps: int) -> Array:
    """After each prompt. It ends with so many decoding `steps`, and the rest goes in chunks.

    A version's stamp is its length here. No request can meet these, as they are freed first.
    """

    def show(spans: dict[int, tuple[int, int]]) -> dict[int, Array]:
        rows = [Row(place, start, end, start) for place, (start, end) in spans.items()]
        tokens = [prompts[place][start:end] for place, (start, end) in spans.items()]
        logits = run(shaping.step(rows, tokens)._replace(action=Action.SHOW))
        return dict(zip(spans, logits, strict=True))

    found: dict[int, Array] = {}
    for place, prompt in enumerate(prompts):
        end = len(prompt) - steps
        for span in pairwise([*range(0, end, shaping.chunk), end]):
            found |= show({place: span})
    for left in range(steps, 0, -1):
        spans = {i: (len(each) - left, len(each) - left + 1) for i, each in enumerate(prompts)}
        for some in [spans] if shaping.batched else [dict([each]) for each in spans.items()]:
            found |= show(some)
    return np.array([*found.values()])
