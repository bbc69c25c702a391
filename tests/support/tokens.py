"""A language model with no weights, whose every token depends on all before it."""

from stageline.pipeline.core.state import CacheTensor
from stageline.pipeline.generation.scheduler import Sequence
from stageline.pipeline.stages.kv_cache import KvCache
from stageline.pipeline.stages.step import Action, Sampling, Step

CONTEXT, END_TOKENS = 100, range(40)


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


def continued(prompt, count):
    """Without any end token."""
    tokens = list(prompt)
    for _ in range(count):
        if (token := next_token(tokens)) in END_TOKENS:
            break
        tokens.append(token)
    return tokens


def sequence(prompt, count):
    return Sequence(list(prompt), len(prompt) + count, Sampling(), END_TOKENS)


class TokenStage:
    """A real cache that holds the tokens themselves, and a model that hashes all of them."""

    def __init__(self, rows):
        self.cache = KvCache([CacheTensor("", "", "int64", 1, 1, True)], rows, CONTEXT)

    def run(self, step):
        step, cache = Step.decode(step.encode()), self.cache
        if step.action is Action.FREE:
            return cache.free(step.rows[0].place)
        cache.begin(step.rows)
        (view,), count = cache.views(cache.line_up(step.rows, step.first)), len(step.tokens[0])
        for own, row, new in zip(view[:, 0, :, 0], step.rows, step.tokens, strict=True):
            own[row.past : row.past + count] = new
        cache.commit(step.rows, count)
        rows = zip(view[:, 0, :, 0], step.rows, strict=True)
        return [next_token(own[: row.past + count].tolist()) for own, row in rows]
