"""Chooses a sequence's next token from its logits."""

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.stages.step import NO_TOKEN, Sampling

_COLDEST, _HOTTEST = 1e-20, 1e20  # temperatures beyond these choose alike, and may not fit float32


def sample(logits: Array, sampling: Sampling, position: int) -> int:
    """The draw follows from the seed and the position alone, so a replay needs no generator.

    Each token has a random clock that runs as fast as its probability, and the first one wins.
    Rounding changes the outcome only in a close race, where in a cumulative sum it shifts all.
    """
    temperature, top_p, top_k, seed = sampling
    best = int(logits.argmax())  # a NaN counts as the largest
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    if not temperature:
        return best
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits[best]) / min(max(temperature, _COLDEST), _HOTTEST))
    if top_k or top_p < 1:
        ranked = np.sort(weights)[::-1][: top_k or None]
        mass = np.cumsum(ranked, dtype=np.float64)
        weights[weights < ranked[np.searchsorted(mass, top_p * mass[-1])]] = 0
    clocks = np.random.default_rng([seed % 2**64, position]).standard_exponential(len(weights))
    return int((weights / clocks).argmax())
