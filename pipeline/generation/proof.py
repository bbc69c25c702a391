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

log = logging.getLogger(__name__)


def prove(decoder: Decoder, wanted: Shaping, places: int, run: RunStep) -> Shaping:
    """As much of `wanted` as is right. Raises ConfigError if nothing is."""
    random = np.random.default_rng(0)
    lengths = [min(length, wanted.context) for length in (_LONG, _SHORT)][:places]
    prompts = [random.integers(decoder.vocabulary, size=each).tolist() for each in lengths]

    def answers(shaping: Shaping, last: int) -> Array:
        return _logits(run, shaping, prompts, last)

    def differs(shaping: Shaping, last: int, right: Array) -> str:
        try:
            error = np.abs(answers(shaping, last) - right).max() / np.abs(right).max()
        except StageError as failure:
            return f"it fails: {failure}"
        return "" if error <= decoder.rounding else f"its logits differ by {error:.1%}"

    alone = Shaping(wanted.context, chunk=1 if decoder.merged else _LONG, batched=False)
    right = answers(alone, last=0)
    if not np.isfinite(right).all() or not np.ptp(right):
        raise ConfigError("the model's logits are all equal, or not numbers; export it again")
    if problem := differs(alone._replace(chunk=_LONG // 3), 1, right):
        if not decoder.merged:
            raise ConfigError(
                f"the model is not the same with its cache as without ({problem}); export it "
                "again, as a causal decoder with past keys and values"
            )
        log.warning("prompts run token by token, since with a past and several, %s", problem)
        wanted = wanted._replace(chunk=1)
    if problem := differs(wanted, 2, right):
        log.warning("each sequence runs alone, since in a batch of unequal ones %s", problem)
        wanted = wanted._replace(batched=False, bucket=1)
    for place in range(len(prompts)):
        run(Step(Action.FREE, [Row(place, _LONG)]))
    return wanted


def _logits(run: RunStep, shaping: Shaping, prompts: list[list[int]], last: int) -> Array:
    """After each prompt. Its `last` tokens are decoding steps, and the rest go in chunks.

    A version's stamp is its length here. No request can meet these, as they are freed first.
    """

    def show(spans: dict[int, tuple[int, int]]) -> dict[int, Array]:
        rows = [Row(place, start, end, start) for place, (start, end) in spans.items()]
        tokens = [prompts[place][start:end] for place, (start, end) in spans.items()]
        logits = run(shaping.step(rows, tokens)._replace(action=Action.SHOW))
        return dict(zip(spans, logits, strict=True))

    found: dict[int, Array] = {}
    for place, prompt in enumerate(prompts):
        end = len(prompt) - last
        for span in pairwise([*range(0, end, shaping.chunk), end]):
            found |= show({place: span})
    for left in range(last, 0, -1):
        spans = {i: (len(each) - left, len(each) - left + 1) for i, each in enumerate(prompts)}
        for some in [spans] if shaping.batched else [dict([each]) for each in spans.items()]:
            found |= show(some)
    return np.array([*found.values()])
