from collections import deque

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from stageline.pipeline.core.state import CacheTensor
from stageline.pipeline.generation import scheduler as policy
from stageline.pipeline.generation.scheduler import Grouping, Sequence, Shaping, StepScheduler
from stageline.pipeline.stages.kv_cache import KvCache
from stageline.pipeline.stages.step import Action, Sampling, StateLost, Step

CONTEXT = 100


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


def continued(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


def sequence(prompt, count):
    return Sequence(list(prompt), len(prompt) + count, Sampling(), ())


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


class AnyMixOfSequences(RuleBasedStateMachine):
    """Plays the readers and the stages. Each lane answers in order, but at its own pace."""

    @initialize(
        replicas=st.lists(st.integers(1, 2), min_size=1, max_size=3),
        places=st.integers(1, 7),
        batched=st.sampled_from([True, True, False]),
    )
    def begin(self, replicas, places, batched):
        self.grouping = grouping = Grouping.of(replicas, places)
        self.scheduler = StepScheduler(grouping, Shaping(CONTEXT, chunk=4, batched=batched))
        self.stage = TokenStage(grouping.rows)
        self.lanes = [deque() for _ in range(grouping.lanes)]
        self.open, self.finished, self.damaged = {}, [[]], False

    def schedule(self, now=0, hurry=False):
        for batch in self.scheduler.schedule(now, hurry):
            assert len(batch.step.rows) <= self.grouping.size
            self.lanes[batch.lane].append(batch)

    def answer(self, lane):
        batch = lane.popleft()
        try:
            tokens = self.stage.run(batch.step)
        except StateLost:
            assert self.damaged, "nothing is replayed without a cause"
            tokens = None
        for each, row in self.scheduler.returned(batch).items():
            if tokens is None:
                self.scheduler.replay(each)
            elif batch.yields and self.scheduler.append(batch, each, tokens[row], now=0):
                assert each.tokens == self.open.pop(each)
                self.finished.append(each.tokens)

    @precondition(lambda self: self.scheduler.has_room)
    @rule(data=st.data(), new=st.lists(st.integers(0, 2), min_size=1, max_size=9))
    def ask(self, data, new):
        prompt = data.draw(st.sampled_from(self.finished[-3:]))[:15] + new
        count = data.draw(st.sampled_from([1, 2, 5, policy.AHEAD + 5]))
        self.open[each := sequence(prompt, count)] = continued(prompt, count)
        self.scheduler.admit(each)
        self.schedule()

    @rule(lane=st.integers(0, 1), steps=st.sampled_from([1, 3, 150]))
    def stages_work(self, lane, steps):
        for _ in range(steps):
            if own := self.lanes[lane % len(self.lanes)]:
                self.answer(own)
                self.schedule()

    @precondition(lambda self: self.open)
    @rule(data=st.data(), leaves=st.booleans())
    def a_reader_reads_or_leaves(self, data, leaves):
        each = list(self.open)[data.draw(st.integers(0, len(self.open) - 1))]
        assert len(each.unread) <= policy.AHEAD or self.damaged
        each.unread.clear()
        if leaves:
            self.scheduler.remove(each)
            del self.open[each]
        self.schedule()

    @rule()
    def the_stage_dies(self):
        self.stage, self.damaged = TokenStage(self.grouping.rows), True

    def teardown(self):
        self.schedule(hurry=True)
        while lane := next(filter(None, self.lanes), None):
            self.answer(lane)
            self.schedule(now=policy.REMEMBER, hurry=True)
        self.schedule(now=policy.REMEMBER)
        for lane in self.lanes:
            while lane:
                self.answer(lane)
        assert not self.open and not self.stage.cache.bytes


TestScheduler = AnyMixOfSequences.TestCase
TestScheduler.settings = settings(
    derandomize=True, deadline=None, max_examples=60, stateful_step_count=30
)


def rounds(scheduler, count):
    """The steps that are under way together, if all come back together."""
    for _ in range(count):
        batches = list(scheduler.schedule(0, hurry=False))
        yield [batch.step for batch in batches]
        for batch in batches:
            for each in scheduler.returned(batch):
                if batch.yields:
                    scheduler.append(batch, each, 7, now=0)


def shapes(steps):
    return sorted(np.shape(step.tokens) for step in steps)


def test_each_stage_has_a_group_and_a_long_prompt_goes_in_chunks_between_their_steps():
    scheduler = StepScheduler(Grouping.of([1, 1], 8), Shaping(1000))
    short = [sequence([i], 50) for i in range(6)]
    for each in short:
        scheduler.admit(each)
    assert shapes([*rounds(scheduler, 5)][-1]) == [(3, 1), (3, 1)]
    scheduler.admit(sequence([9] * 300, 5))
    assert shapes([*rounds(scheduler, 2)][-1]) == [(1, 64), (1, 64), (3, 1), (3, 1)]
    for each in short[::2]:
        scheduler.remove(each)
    assert shapes([*rounds(scheduler, 3)][-1]) == [(2, 1), (2, 1)]


def test_a_cache_is_reused_only_by_a_prompt_that_continues_all_of_it():
    scheduler = StepScheduler(Grouping.of([1], 8), Shaping(1000))
    scheduler.admit(sequence([1, 2, 3], 2))
    list(rounds(scheduler, 3))
    for prompt, reused in ([1, 2, 3, 9], 0), ([1, 2, 3, 7, 9], 0), ([1, 2, 3, 7, 7, 9], 4):
        scheduler.admit(each := sequence(prompt, 1))
        assert each.cached == reused
