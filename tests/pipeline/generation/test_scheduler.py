from collections import deque

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from stageline.pipeline.generation import scheduler as policy
from stageline.pipeline.generation.scheduler import Grouping, Shaping, StepScheduler
from stageline.pipeline.stages.step import StateLost
from tests.support.tokens import CONTEXT, TokenStage, continued, sequence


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
                    scheduler.append(batch, each, 77, now=0)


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
    for prompt, reused in ([1, 2, 3, 9], 0), ([1, 2, 3, 77, 9], 0), ([1, 2, 3, 77, 77, 9], 4):
        scheduler.admit(each := sequence(prompt, 1))
        assert each.cached == reused


def test_groups_take_turns_to_run_ahead_unless_they_are_about_to_change():
    scheduler = StepScheduler(Grouping.of([1, 1], 8), Shaping(1000))
    for each in sequence([1], 50), sequence([2], 4):
        scheduler.admit(each)
    list(rounds(scheduler, 1))
    under_way, followed = deque(scheduler.schedule(0, hurry=False)), []
    for _ in range(4):
        for follower in iter(scheduler.run_ahead, None):
            under_way.append(follower)
            followed.append(follower.members[0][0].tokens[0])
        for each in scheduler.returned(oldest := under_way.popleft()):
            scheduler.append(oldest, each, 77, now=0)
    assert followed == [1, 2, 1, 2, 1]
    scheduler.admit(sequence([3], 50))
    scheduler.returned(under_way.popleft())
    assert not scheduler.run_ahead()
