from collections import deque
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stageline.pipeline.runtime.scheduler import Scheduler


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Plays the callers and the workers."""

    @initialize(stages=st.integers(1, 4), depth=st.integers(1, 3), slots=st.integers(1, 12))
    def begin(self, stages, depth, slots):
        self.scheduler = Scheduler(stages, depth, slots)
        self.depth = depth
        self.workers = [deque() for _ in range(stages)]
        self.ids = count()
        self.requests = {}  # by slot: its id, and the stage that it needs next
        self.cancelled = set()
        self.last_started = [-1] * stages
        self.send(self.scheduler.resume())

    def send(self, tickets):
        for stage, slot in tickets:
            id, next_stage = self.requests[slot]
            assert stage == next_stage and slot not in self.cancelled
            assert id > self.last_started[stage], "requests pass each stage once, in order"
            self.last_started[stage] = id
            self.workers[stage].append(slot)

    @rule(times=st.integers(1, 5))
    def submit(self, times):
        for _ in range(times):
            if (slot := self.scheduler.claim()) is not None:
                assert slot not in self.requests, "a slot has one owner"
                self.requests[slot] = next(self.ids), 0
                self.send(self.scheduler.submit(slot))

    @precondition(lambda self: any(self.workers))
    @rule(data=st.data(), succeeded=st.sampled_from([True, True, True, False]))
    def some_worker_finishes(self, data, succeeded):
        busy = [stage for stage, tickets in enumerate(self.workers) if tickets]
        self.finish(data.draw(st.sampled_from(busy)), succeeded)

    def finish(self, stage, succeeded):
        slot, out, tickets = self.scheduler.finish(stage, succeeded)
        assert slot == self.workers[stage].popleft()
        assert out == (not succeeded or slot in self.cancelled or stage == len(self.workers) - 1)
        self.requests[slot] = self.requests[slot][0], stage + 1
        self.send(tickets)
        if out:
            del self.requests[slot]
            self.cancelled.discard(slot)
            self.scheduler.release(slot)

    @precondition(lambda self: self.requests.keys() - self.cancelled)
    @rule(data=st.data())
    def cancel(self, data):
        slot = data.draw(st.sampled_from(sorted(self.requests.keys() - self.cancelled)))
        if any(slot in tickets for tickets in self.workers):
            self.cancelled.add(slot)
        else:
            del self.requests[slot]
        self.send(self.scheduler.cancel(slot))

    @invariant()
    def queues_are_bounded(self):
        for stage, tickets in enumerate(self.workers):
            here = sum(next_stage == stage for _, next_stage in self.requests.values())
            assert here - bool(tickets) == self.scheduler.queued(stage) <= self.depth

    @invariant()
    def a_worker_rests_only_for_lack_of_work_or_room(self):
        for stage, tickets in enumerate(self.workers):
            if self.scheduler.queued(stage) and not tickets:
                assert self.scheduler.queued(stage + 1) == self.depth

    def teardown(self):
        while busy := [stage for stage, tickets in enumerate(self.workers) if tickets]:
            self.finish(busy[0], succeeded=True)
        assert not self.requests and self.scheduler.idle


TestScheduler = AnyOrderOfEvents.TestCase
TestScheduler.settings = settings(derandomize=True, deadline=None, max_examples=200)
