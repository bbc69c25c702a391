from collections import deque
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stageline.pipeline.runtime.scheduler import Scheduler


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Plays the callers and the workers."""

    @initialize(
        replicas=st.lists(st.sampled_from([1, 1, 2, 3]), min_size=1, max_size=4),
        depth=st.integers(1, 3),
        slots=st.integers(1, 16),
        remote=st.sets(st.integers(0, 3), max_size=2),
    )
    def begin(self, replicas, depth, slots, remote):
        self.scheduler = Scheduler(replicas, depth, slots, remote)
        self.depths = [depth, *(max(depth, each) for each in replicas)]
        for i in remote & set(range(len(replicas))):  # each replica has three tickets under way
            self.depths[i] = max(self.depths[i], 2 * replicas[i])
            self.depths[i + 1] = max(self.depths[i + 1], 3 * replicas[i])
        self.stages = [[deque() for _ in range(each)] for each in replicas]
        self.turns = count()
        self.requests = {}  # by slot: the stage that it needs next, and when it joined its line
        self.cancelled = set()
        self.last_started = [-1] * len(replicas)
        self.dead = [(i, r) for i, each in enumerate(replicas) for r in range(each)]
        self.returned = [set() for _ in replicas]  # by dead workers, and not sent out again yet
        self.over = [0] * len(replicas)  # what deaths have added to each line
        while self.dead:
            self.revive()

    def busy(self):
        workers = [(i, r) for i, stage in enumerate(self.stages) for r in range(len(stage))]
        return [(i, r) for i, r in workers if self.stages[i][r]]

    def is_sent(self, slot):
        return any(slot in self.stages[i][r] for i, r in self.busy())

    def release(self, slot):
        del self.requests[slot]
        self.cancelled.discard(slot)
        self.scheduler.release(slot)

    def send(self):
        tickets = self.scheduler.dispatch()
        for stage, replica, slot in [(*post, slot) for post in tickets for slot in tickets[post]]:
            next_stage, turn = self.requests[slot]
            assert stage == next_stage and slot not in self.cancelled
            assert (stage, replica) not in self.dead and not self.is_sent(slot)
            if slot in self.returned[stage]:
                self.returned[stage].remove(slot)
            else:
                assert turn > self.last_started[stage], "requests leave each line once, in order"
                assert not self.returned[stage], "those that came back go first"
                self.last_started[stage] = turn
            self.stages[stage][replica].append(slot)

    @rule(times=st.integers(1, 5))
    def submit(self, times):
        for _ in range(times):
            if (slot := self.scheduler.claim()) is not None:
                assert slot not in self.requests, "a slot has one owner"
                self.requests[slot] = 0, next(self.turns)
                self.scheduler.submit(slot)
                self.send()

    @precondition(lambda self: self.busy())
    @rule(data=st.data(), succeeded=st.sampled_from([True, True, True, False]))
    def some_worker_finishes(self, data, succeeded):
        stage, replica = data.draw(st.sampled_from(self.busy()))
        for _ in range(data.draw(st.integers(1, len(self.stages[stage][replica])))):
            self.finish(stage, replica, succeeded)
        self.send()

    @precondition(lambda self: not self.dead)
    @rule()
    def runs_turn_out_to_be_quick(self):
        for _ in range(8):
            self.submit(1)
            self.run_empty()

    def run_empty(self):
        while busy := self.busy():
            self.finish(*busy[0], succeeded=True)
            self.send()

    def finish(self, stage, replica, succeeded):
        slot, out = self.scheduler.finish(stage, replica, succeeded, seconds=0)
        assert slot == self.stages[stage][replica].popleft()
        assert out == (not succeeded or slot in self.cancelled or stage == len(self.stages) - 1)
        self.requests[slot] = stage + 1, next(self.turns)
        if out:
            self.release(slot)

    @rule(data=st.data(), evict=st.booleans())
    def some_worker_dies(self, data, evict):
        stage = data.draw(st.sampled_from(range(len(self.stages))))
        replica = data.draw(st.sampled_from(range(len(self.stages[stage]))))
        if (stage, replica) in self.dead:
            return
        held, self.stages[stage][replica] = list(self.stages[stage][replica]), deque()
        self.dead.append((stage, replica))
        out = self.scheduler.leave(stage, replica, evict)
        assert set(out) == {*held[:evict], *self.cancelled.intersection(held)}
        self.returned[stage] |= set(held) - set(out)
        self.over[stage] = len(self.stages[stage])
        self.send()
        for slot in out:
            self.release(slot)

    @precondition(lambda self: self.dead)
    @rule()
    def revive(self):
        self.scheduler.join(*self.dead.pop(0))
        self.send()

    @precondition(lambda self: self.requests.keys() - self.cancelled)
    @rule(data=st.data())
    def cancel(self, data):
        slot = data.draw(st.sampled_from(sorted(self.requests.keys() - self.cancelled)))
        with_a_worker = self.is_sent(slot)
        freed = self.scheduler.cancel(slot)
        assert freed != with_a_worker
        if freed:
            self.returned[self.requests.pop(slot)[0]].discard(slot)
        else:
            self.cancelled.add(slot)
        self.send()

    @invariant()
    def queues_are_bounded(self):
        for i, workers in enumerate(self.stages):
            here = sum(next_stage == i for next_stage, _ in self.requests.values())
            assert here - sum(map(bool, workers)) == self.scheduler.queued(i)
            assert self.scheduler.queued(i) <= self.depths[i] + self.over[i]

    @invariant()
    def a_stage_rests_only_for_lack_of_work_or_room(self):
        for i, workers in enumerate(self.stages):
            if self.scheduler.queued(i) and self.scheduler.workers(i) and not any(workers):
                assert self.scheduler.queued(i + 1) >= self.depths[i + 1]

    def teardown(self):
        while self.dead:
            self.revive()
        self.run_empty()
        assert not self.requests and self.scheduler.idle


TestScheduler = AnyOrderOfEvents.TestCase
TestScheduler.settings = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(("replicas", "seconds", "held"), [(1, 0, 9), (1, 0.01, 2), (2, 0, 2)])
def test_only_a_quick_and_lone_worker_holds_many_tickets(replicas, seconds, held):
    scheduler = Scheduler([replicas], depth=9, slots=16)
    for replica in range(replicas):
        scheduler.join(0, replica)
    for _ in range(8):
        scheduler.submit(scheduler.claim())
        scheduler.dispatch()
        scheduler.release(scheduler.finish(0, 0, True, seconds)[0])
    for _ in range(9):
        scheduler.submit(scheduler.claim())
    assert len(scheduler.dispatch()[0, 0]) == held
