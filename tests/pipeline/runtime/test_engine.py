"""The promise, under any order of events. The slots are real, and the workers are played here."""

import os
from collections import Counter, deque
from contextlib import ExitStack, closing

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stageline.pipeline import PipelineFull, PipelineStopped, Result, StageError
from stageline.pipeline.plan import Device, Part, Placement, Plan, StagePlan, TensorSpec
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.pool import Pool
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.slot import Slot
from stageline.pipeline.ticket import Receipt
from stageline.proto.waiting import Wait


def adding_one(replicas):
    """A plan in which stage i reads tensor i, and writes that plus one."""
    part, cpu = Part("", ["x"], ["y"]), Placement(Device("cpu"), [0])
    stages = (
        StagePlan(f"s{i}", part, [cpu] * count, [i], [i + 1], [0, i])
        for i, count in enumerate(replicas)
    )
    spec = TensorSpec("x", np.dtype(np.int64), (None,))
    return Plan("p", (spec,), (spec,), (len(replicas),), tuple(stages))


class Played:
    def __init__(self, stage, replica):
        self.stage, self.replica, self.tickets, self.held = stage, replica, 0, deque()

    def send(self, slots):
        self.tickets += len(slots)
        self.held += slots


class AnyOrderOfEvents(RuleBasedStateMachine):
    @initialize(
        replicas=st.lists(st.sampled_from([1, 1, 2]), min_size=1, max_size=3),
        depth=st.integers(1, 3),
        slots=st.integers(1, 8),
        batch=st.sampled_from([0, 0, 2, 3]),
    )
    def begin(self, replicas, depth, slots, batch):
        self.plan, self.stack, alarm = adding_one(replicas), ExitStack(), os.eventfd(0)
        self.stack.callback(os.close, alarm)
        made = (closing(Slot.create(self.plan.tensors)) for _ in range(slots))
        self.slots = list(map(self.stack.enter_context, made))
        self.engine = Engine(self.plan, depth, self.slots, alarm, None)
        self.engine.pool = Pool(batch, 0, depth) if batch else None
        self.bound = self.engine.capacity + depth * batch
        self.inputs, self.answers = {}, Counter()  # by request
        self.excuses = {}  # by request: the errors that it may get
        self.deaths = Counter()  # by request and stage
        self.workers, self.lost, self.ended = [], set(), False
        self.dead = [(i, r) for i, count in enumerate(replicas) for r in range(count)]
        while self.dead:
            self.restart()

    def busy(self):
        return [] if self.ended else [worker for worker in self.workers if worker.held]

    def owners(self, slot):
        numbers = set(self.slots[slot].read(0) // 100)
        return [request for request, x in self.inputs.items() if x[0] // 100 in numbers]

    def excuse(self, requests, error):
        for request in requests:
            self.excuses[request].add(error)

    @rule(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=4))
    def submit(self, sizes):
        for rows in sizes:
            x = 100 * len(self.inputs) + np.arange(rows)
            request = Request(on_answer=lambda each: self.answers.update([each]))
            try:
                self.engine.submit(request, [x], Wait(0))
            except (PipelineFull, PipelineStopped):
                assert not request.id and request not in self.answers
            else:
                self.inputs[request], self.excuses[request] = x, set()

    @precondition(lambda self: self.busy())
    @rule(
        picks=st.lists(st.integers(0, 5), min_size=1, max_size=4),
        failing=st.integers(0, 6),
        together=st.integers(1, 3),
    )
    def some_workers_finish(self, picks, failing, together):
        for turn, pick in enumerate(picks):
            if busy := self.busy():
                self.finish(busy[pick % len(busy)], turn == failing - 3, together)

    def finish(self, worker, fails=False, together=1):
        count = min(together, len(worker.held))
        self.engine.on_receipts(worker, [self.run(worker, fails and not i) for i in range(count)])

    def run(self, worker, fails):
        number, stage = worker.held.popleft(), self.plan.stages[worker.stage]
        slot, owners = self.slots[number], self.owners(number)
        assert slot.withdrawn == all(each.answer is not None for each in owners)
        if slot.withdrawn:
            receipt = Receipt(0, 0, 0, "skipped")
        elif fails:
            self.excuse(owners if len(owners) == 1 else [], StageError)
            receipt = Receipt(0, 0, 0, "failed", "bad luck")
        else:
            slot.write(stage.writes, [slot.read(*stage.reads) + 1], stage.keep)
            receipt = Receipt(0, 0, 0, "eager")
        return receipt

    @precondition(lambda self: self.workers and not self.ended)
    @rule(pick=st.integers(0, 5), running=st.booleans())
    def some_worker_dies(self, pick, running):
        worker = self.workers.pop(pick % len(self.workers))
        if running and worker.held:
            slot, stage = self.slots[worker.held[0]], self.plan.stages[worker.stage]
            slot.started = True
            slot.write(stage.writes, [np.full(7, -1)], stage.keep)  # half-way through its outputs
            for request in self.owners(worker.held[0]):
                self.deaths[request, worker.stage] += 1
                if self.deaths[request, worker.stage] >= 2:
                    self.excuse([request], StageError)
        self.dead.append((worker.stage, worker.replica))
        self.engine.on_death(worker, "it died")

    @precondition(lambda self: self.dead and not self.ended)
    @rule()
    def restart(self):
        if (worker := Played(*self.dead.pop(0))).stage not in self.lost:
            self.workers.append(worker)
            self.engine.attach(worker)

    @precondition(lambda self: self.inputs)
    @rule(pick=st.integers(1, 6))
    def cancel(self, pick):
        request = list(self.inputs)[-pick:][0]
        self.excuse([request], PipelineStopped)
        self.engine.cancel(request)

    @precondition(lambda self: len(self.inputs) > 10 and not self.ended)
    @rule(how=st.sampled_from(["drain", "end", "give up"]))
    def stop(self, how):
        self.engine.drain(60)
        if how == "end":
            self.excuse(self.inputs, PipelineStopped)
            self.engine.end()
            self.ended = True
        elif how == "give up":
            for stage in {i for i, _ in self.dead} - {worker.stage for worker in self.workers}:
                self.excuse(self.inputs, StageError)
                self.engine.give_up(stage, "it is gone", 60)
                self.lost.add(stage)

    @invariant()
    def each_request_has_at_most_its_own_result_or_an_error_with_a_cause(self):
        if not self.ended:
            self.engine.launch_batches()
        for request, times in self.answers.items():
            assert times == 1
            if isinstance(request.answer, Result):
                expected = self.inputs[request] + len(self.plan.stages)
                np.testing.assert_array_equal(request.answer[0], expected, strict=True)
            else:
                assert type(request.answer) in self.excuses[request]
            assert getattr(request.answer, "id", request.id) == request.id

    @invariant()
    def the_bounds_hold_and_no_slot_has_two_owners(self):
        assert len(self.inputs) - len(self.answers) <= self.bound
        held = [slot for worker in self.workers for slot in worker.held]
        assert len(held) == len(set(held))

    def teardown(self):
        with self.stack:
            while self.dead and not self.ended:
                self.restart()
            self.each_request_has_at_most_its_own_result_or_an_error_with_a_cause()
            while busy := self.busy():
                self.finish(busy[0])
                self.each_request_has_at_most_its_own_result_or_an_error_with_a_cause()
            assert self.answers.keys() == self.inputs.keys()
            assert sum(self.engine.metrics.requests.values()) == len(self.inputs)
            assert self.ended or self.engine.detach_if_idle(), "every slot has come back"


TestEngine = AnyOrderOfEvents.TestCase
TestEngine.settings = settings(derandomize=True, deadline=None, max_examples=200)
