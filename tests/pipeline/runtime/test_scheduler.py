from dataclasses import dataclass, field, replace
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stageline.pipeline.core.topology import FRONT, Node, Topology
from stageline.pipeline.runtime.scheduler import Scheduler, depths
from tests.support.played import topologies


@dataclass
class Played:
    """A request."""

    turn: int
    lane: int | None
    needed: set
    done: set = field(default_factory=set)
    tickets: dict = field(default_factory=dict)  # by stage: the replica and the serial
    cancelled: bool = False
    troubled: bool = False  # it has had a ticket taken back, or may have lost a tensor


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Plays the callers and the workers of any graph of stages."""

    @initialize(
        topology=topologies((1, 1, 2, 3), [FRONT], 6) | topologies((1, 1, 2), most=6),
        on_ray=st.integers(0, 12),
        batches=st.integers(0, 12),
        lanes=st.sampled_from([0, 0, 3]),
        depth=st.integers(1, 3),
        slots=st.integers(1, 16),
        pool=st.sampled_from([False, False, True]),
    )
    def begin(self, topology, on_ray, batches, lanes, depth, slots, pool):
        self.nodes = [
            replace(
                node, on_ray=i == on_ray and not node.remote, batch=4 * (i == batches != on_ray)
            )
            for i, node in enumerate(topology.nodes)
        ]
        self.topology = replace(topology, nodes=tuple(self.nodes), sequences=bool(lanes))
        self.scheduler = Scheduler(self.topology, depth, slots, count(1), pool)
        self.pool, self.seconds, self.pooled = pool, 1, False
        self.depths, self.lanes, self.turns = depths(self.topology, depth), lanes, count()
        self.requests, self.last_granted, self.calm = {}, {}, True
        self.dead = [(i, r) for i, node in enumerate(self.nodes) for r in range(node.replicas)]
        while self.dead:
            self.revive()

    def runnable(self):
        return [
            (slot, stage)
            for slot, request in self.requests.items()
            for stage in request.tickets
            if self.topology.ancestors[stage] <= request.done
        ]

    def advance(self):
        while self.scheduler.landed:
            slot, complete = self.scheduler.landed.pop(0)
            request = self.requests[slot]
            assert complete == (request.done == request.needed)
            assert not request.tickets, "no worker has a request that has landed"
            if complete or request.cancelled:
                self.scheduler.take_out(slot)
                self.scheduler.release(slot)
                del self.requests[slot]
            else:
                self.scheduler.start_over(slot, afresh=True)
                request.done.clear()
        for leg in self.scheduler.dispatch():
            request = self.requests[leg.slot]
            assert not request.cancelled and leg.done == sum(1 << each for each in request.done)
            route = {stage: each - 1 for stage, each in enumerate(leg.route) if each}
            for stage, replica in route.items():
                assert stage not in {*request.done, *request.tickets}, "each stage runs it once"
                assert self.topology.ancestors[stage] <= {*request.done, *route} <= request.needed
                assert (stage, replica) not in self.dead
                request.tickets[stage] = replica, leg.serial
                self.check_turn(request, stage, replica)

    def check_turn(self, request, stage, replica):
        if self.calm and request.lane is not None:
            assert replica == request.lane % self.nodes[stage].replicas
        line = (stage, None if self.topology.in_order[stage] else request.lane)
        if (self.topology.in_order[stage] or self.lanes) and not request.troubled:
            assert request.turn > self.last_granted.get(line, -1), "requests keep their order"
            self.last_granted[line] = request.turn

    def take_back(self, request, stage):
        """With the tickets that the stage would have handed on."""
        del request.tickets[stage]
        request.troubled = True
        for each in self.topology.hands_to[stage]:
            if each in request.tickets:
                self.take_back(request, each)

    def finish(self, slot, stage, succeeded):
        request = self.requests[slot]
        replica, serial = request.tickets[stage]
        assert self.scheduler.finish(stage, replica, slot, serial, succeeded, self.seconds)
        assert not self.scheduler.finish(stage, replica, slot, serial, succeeded, self.seconds)
        if succeeded:
            del request.tickets[stage]
            request.done.add(stage)
        else:
            self.take_back(request, stage)
            self.recall(slot)

    def recall(self, slot):
        """Hosts answer the tickets whose inputs will never come."""
        request = self.requests[slot]
        for stage in sorted(request.tickets):
            if stage in request.tickets and self.nodes[stage].machine != FRONT:
                self.finish(slot, stage, succeeded=False)

    @rule(times=st.integers(1, 5), wanted=st.none() | st.sets(st.integers(0, 6), max_size=2))
    def submit(self, times, wanted=None):
        every = set(range(len(self.nodes)))
        needed = every if wanted is None or self.lanes else self.topology.needed_for(wanted)
        skipped = sum(1 << each for each in every - needed)
        for _ in range(times):
            if (slot := self.scheduler.claim()) is not None:
                assert slot not in self.requests, "a slot has one owner"
                turn = next(self.turns)
                self.requests[slot] = Played(
                    turn, turn % self.lanes if self.lanes else None, needed
                )
                self.scheduler.submit(slot, self.requests[slot].lane, skipped=skipped)
                self.advance()

    @precondition(lambda self: self.runnable())
    @rule(picks=st.lists(st.integers(0, 9), min_size=1, max_size=6), fails=st.integers(0, 20))
    def some_workers_finish(self, picks, fails):
        for i, pick in enumerate(picks):
            if runnable := self.runnable():
                slot, stage = runnable[pick % len(runnable)]
                self.finish(slot, stage, succeeded=i != fails)
                if i == fails:
                    self.give_up(slot)
                self.advance()

    @precondition(lambda self: not self.dead)
    @rule()
    def runs_turn_quick(self):
        self.seconds, self.pooled = 0, self.pool
        for _ in range(8):
            self.submit(1)
            self.run_empty()

    @rule()
    def runs_turn_slow(self):
        self.seconds = 1

    def run_empty(self):
        while runnable := self.runnable():
            self.finish(*runnable[0], succeeded=True)
            self.advance()

    @rule(pick=st.integers(0, 17))
    def some_worker_dies(self, pick):
        workers = [(i, r) for i, node in enumerate(self.nodes) for r in range(node.replicas)]
        if (worker := workers[pick % len(workers)]) in self.dead:
            return
        (stage, replica), self.calm = worker, False
        self.dead.append(worker)
        held = {s for s, r in self.requests.items() if r.tickets.get(stage, [-1])[0] == replica}
        assert set(self.scheduler.leave(stage, replica)) == held
        for slot in held:
            self.take_back(self.requests[slot], stage)
            if self.nodes[stage].machine != FRONT:
                self.scheduler.halt(slot)
                self.recall(slot)
        self.advance()

    @precondition(lambda self: self.dead)
    @rule()
    def revive(self):
        self.scheduler.join(*self.dead.pop(0))
        self.advance()

    @precondition(lambda self: self.requests)
    @rule(pick=st.integers(0, 15))
    def cancel(self, pick):
        self.give_up([*self.requests][pick % len(self.requests)])
        self.advance()

    def give_up(self, slot):
        self.requests[slot].cancelled = True
        self.scheduler.cancel(slot)
        self.recall(slot)

    @invariant()
    def queues_are_bounded(self):
        for stage, depth in enumerate(self.depths if self.calm and not self.pooled else ()):
            spare = self.nodes[stage].replicas  # a worker's place outlasts a ticket that is not due
            assert self.scheduler.queued(stage) <= depth + spare

    @invariant()
    def nothing_waits_unless_a_worker_is_busy_or_missing(self):
        assert not self.requests or self.dead or self.runnable()

    def teardown(self):
        while self.dead:
            self.revive()
        self.run_empty()
        assert not self.requests and self.scheduler.idle


TestScheduler = AnyOrderOfEvents.TestCase
TestScheduler.settings = settings(derandomize=True, deadline=None, max_examples=200)


def staffed(*nodes, depth=4, pool=False):
    scheduler = Scheduler(Topology(1, (len(nodes),), nodes), depth, 32, count(1), pool)
    for stage, node in enumerate(nodes):
        for replica in range(node.replicas):
            scheduler.join(stage, replica)
    return scheduler


def test_a_lone_request_gets_a_fork_its_branches_and_their_join_in_one_leg():
    scheduler = staffed(Node((0,), (1,)), Node((1,), (2,)), Node((1,), (3,)), Node((2, 3), (4,)))
    scheduler.submit(scheduler.claim())
    assert [leg.route for leg in scheduler.dispatch()] == [bytes([1, 1, 1, 1])]


def test_a_quick_branch_runs_no_further_ahead_than_the_join_has_places():
    scheduler, passed = staffed(Node((0,), (1,)), Node((0,), (2,)), Node((1, 2), (3,)), depth=2), 0
    while (slot := scheduler.claim()) is not None:
        scheduler.submit(slot)
        for leg in scheduler.dispatch():
            passed += bool(leg.route[0] and scheduler.finish(0, 0, leg.slot, leg.serial, True, 1))
    assert passed == 3 and len(scheduler.free) == 32 - 3


@pytest.mark.parametrize(
    ("pool", "seconds", "taken"),
    [
        (True, [(0, 0)] * 8, 32),
        (True, [(0, 0)] * 20 + [(0, 1)], 32),
        (True, [(0, 0)] * 20 + [(0, 1)] * 9, 5),
        (True, [(0, 1)] * 8, 5),
        (False, [(0, 0)] * 8, 5),
    ],
)
def test_places_are_pooled_only_while_every_stage_is_quick(pool, seconds, taken):
    scheduler = staffed(Node((0,), (1,)), Node((1,), (2,)), pool=pool)
    for own in seconds:
        scheduler.submit(slot := scheduler.claim())
        (leg,) = scheduler.dispatch()
        for stage, each in enumerate(own):
            scheduler.finish(stage, 0, slot, leg.serial, True, each)
        scheduler.take_out(slot)
        scheduler.release(slot)
    legs = []
    while (slot := scheduler.claim()) is not None:
        scheduler.submit(slot)
        legs += scheduler.dispatch()
    assert len(legs) < len(scheduler.upstream(0)) == taken


@pytest.mark.parametrize(("replicas", "seconds", "held"), [(1, 0, 9), (1, 0.01, 2), (2, 0, 2)])
def test_only_a_quick_and_lone_worker_holds_many_tickets(replicas, seconds, held):
    scheduler = staffed(Node((0,), (1,), replicas), depth=9)
    for _ in range(8):
        scheduler.submit(slot := scheduler.claim())
        (leg,) = scheduler.dispatch()
        scheduler.finish(0, 0, slot, leg.serial, True, seconds)
        scheduler.take_out(slot)
    for _ in range(9):
        scheduler.submit(scheduler.claim())
    assert [leg.route for leg in scheduler.dispatch()].count(b"\1") == held
