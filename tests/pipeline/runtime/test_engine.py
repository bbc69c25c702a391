"""The promise, under any order of events. The slots are real. Workers and threads are played."""

from collections import Counter, deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stageline.pipeline import ConfigError, PipelineFull, PipelineStopped, Result, StageError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.plan import Device, Host, Part, Placement, Plan, StagePlan, TensorSpec
from stageline.pipeline.runtime import engine
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.supervisor import State
from stageline.pipeline.worker.protocol import Report


def adding(step, replicas, remote):
    """A plan in which stage i reads tensor i, and writes that plus `step`."""
    part, stages = Part(str(step), ["x"], ["y"]), []
    for i, count in enumerate(replicas):
        device = Device("cpu", site=Host("h:1", Path()) if i == remote else None)
        stages.append(
            StagePlan(f"s{i}", part, [Placement(device, [0])] * count, [i], [i + 1], [0, i])
        )
    spec = TensorSpec("x", np.dtype(np.int64), (None,))
    return Plan("p", (spec,), (spec,), (len(replicas),), tuple(stages))


class PlayedDispatcher:
    """Acts at once. While it is `slow`, copies wait until they are told to finish."""

    def __init__(self, advance, crashed):
        self.advance, self.slow, self.copies = advance, False, deque()

    def call(self, action):
        action()
        for _ in range(3):  # the real one goes round again when asked to
            self.advance()

    post = call_or_post = call

    def copy(self, size, job, then, otherwise):
        if self.slow:
            self.copies.append(lambda: then(job()))
        else:
            then(job())

    def log(self, job):
        pass


class PlayedWorker:
    born = 0

    def __init__(self, router, stage, replica):
        self.router, self.stage, self.replica, self.held = router, stage, replica, deque()

    def send(self, slots):
        self.held += slots


class PlayedSupervisor:
    def __init__(self, router, *_):
        self.router, self.state, self.error = router, State.PARKED, None
        self.stages = [[SimpleNamespace(ready=None)] for _ in router.plan.stages]
        self.workers, self.dead, self.lost = [], [], set()

    def start(self, on_trial):
        self.state = State.LOADING if on_trial else State.RUNNING
        counts = enumerate(self.router.plan.replica_counts)
        self.dead = [(i, replica) for i, count in counts for replica in range(count)]

    def stop(self):
        self.state = State.ENDED if self.state in (State.PARKED, State.ENDED) else State.STOPPING

    def restart(self):
        if (worker := PlayedWorker(self.router, *self.dead.pop(0))).stage not in self.lost:
            self.workers.append(worker)
            self.router.attach(worker.stage, worker.replica, worker)


class AnyOrderOfEvents(RuleBasedStateMachine):
    @initialize(
        replicas=st.lists(st.sampled_from([1, 1, 2]), min_size=1, max_size=3),
        remote=st.sampled_from([None, None, 0, 1]),
        depth=st.integers(1, 3),
        batch=st.sampled_from([0, 0, 2, 3]),
    )
    def begin(self, replicas, remote, depth, batch):
        self.patches = patch.multiple(
            engine,
            Dispatcher=PlayedDispatcher,
            Supervisor=self.supervise,
            RuntimeThread=Mock(),
            WarmUp=Mock(),
        )
        self.patches.start()
        keys = {"batching": {"max_size": batch}} if batch else {}
        config = configure({"model": "m.onnx", "queue": {"depth": depth}} | keys)
        self.plan = partial(adding, replicas=replicas, remote=remote)
        self.supervisors, self.steps = [], 0
        self.engine = engine.Engine(self.plan(1), config, Mock())
        self.dispatcher = self.engine._dispatcher
        self.switch(beside=True)
        self.successor_loads(works=True)
        self.bound = self.engine.capacity + depth * batch
        self.inputs, self.answers = {}, Counter()  # by request
        self.least_step = {}  # by request: of the plan that served when it was submitted
        self.excuses = {}  # by request: the errors that it may get
        self.deaths = Counter()  # by request and stage

    def supervise(self, *arguments):
        self.supervisors.append(PlayedSupervisor(*arguments))
        return self.supervisors[-1]

    def those(self, state):
        return [each for each in self.supervisors if each.state is state]

    def workers(self):
        return [worker for each in self.those(State.RUNNING) for worker in each.workers]

    def busy(self):
        return [worker for worker in self.workers() if worker.held]

    def short_handed(self):
        return [each for each in self.those(State.RUNNING) if each.dead]

    def owners(self, slot):
        numbers = set(slot.read(0) // 100)
        return [request for request, x in self.inputs.items() if x[0] // 100 in numbers]

    def excuse(self, requests, error):
        for request in requests:
            self.excuses[request].add(error)

    @rule(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=4), patient=st.booleans())
    def submit(self, sizes, patient):
        def count(request):
            self.answers.update([request])

        for rows in sizes:
            x = 100 * len(self.inputs) + np.arange(rows)
            request = Request([x], on_answer=count, on_refusal=count)
            self.inputs[request], self.excuses[request] = x, set()
            self.least_step[request] = int(self.engine.plan.stages[0].part.path)
            self.engine.submit(request)
            if not patient:
                self.excuse([request], PipelineFull)
                self.engine.withdraw(request)

    @precondition(lambda self: self.busy())
    @rule(
        picks=st.lists(st.integers(0, 5), min_size=1, max_size=4),
        outcome=st.sampled_from(["eager"] * 4 + ["failed", "lost"]),
        together=st.integers(1, 3),
    )
    def some_workers_finish(self, picks, outcome, together):
        for turn, pick in enumerate(picks):
            if busy := self.busy():
                self.finish(busy[pick % len(busy)], "eager" if turn else outcome, together)

    def finish(self, worker, outcome="eager", together=1):
        count = min(together, len(worker.held))
        reports = [self.run(worker, "eager" if i else outcome) for i in range(count)]
        hear = worker.router.on_reports
        self.dispatcher.call(partial(hear, worker.stage, worker.replica, reports))

    def run(self, worker, outcome):
        slot = worker.router.slots[worker.held.popleft()]
        stage, owners = worker.router.plan.stages[worker.stage], self.owners(slot)
        assert slot.withdrawn == all(each.answer is not None for each in owners)
        if slot.withdrawn:
            return Report(0, "done")
        if outcome == "eager":
            slot.write(stage.writes, [slot.read(*stage.reads) + int(stage.part.path)], stage.keep)
            return Report(0, outcome)
        self.excuse(owners if len(owners) == 1 and outcome == "failed" else [], StageError)
        return Report(0, outcome, error="bad luck")

    @precondition(lambda self: self.workers())
    @rule(pick=st.integers(0, 5), running=st.booleans())
    def some_worker_dies(self, pick, running):
        worker = self.workers()[pick % len(self.workers())]
        if running and worker.held:
            slot = worker.router.slots[worker.held[0]]
            stage = worker.router.plan.stages[worker.stage]
            slot.started = True
            slot.write(stage.writes, [np.full(7, -1)], stage.keep)  # half-way through its outputs
            for request in self.owners(slot):
                self.deaths[request, worker.stage] += 1
                if self.deaths[request, worker.stage] >= 2:
                    self.excuse([request], StageError)
        (supervisor,) = (each for each in self.supervisors if worker in each.workers)
        supervisor.workers.remove(worker)
        supervisor.dead.append(post := (worker.stage, worker.replica))
        self.dispatcher.call(
            partial(worker.router.detach, *post, Report(0, "dead", error="it died"))
        )

    @precondition(lambda self: self.short_handed())
    @rule()
    def restart(self):
        self.dispatcher.call(self.short_handed()[0].restart)

    @rule()
    def copies_become_slow_or_quick(self):
        self.dispatcher.slow = not self.dispatcher.slow

    @precondition(lambda self: self.dispatcher.copies)
    @rule(last=st.booleans())
    def a_copy_ends(self, last):
        copies = self.dispatcher.copies
        self.dispatcher.call(copies.pop() if last else copies.popleft())

    @precondition(lambda self: self.engine._rollout.settled)
    @rule(beside=st.booleans())
    def switch(self, beside):
        self.steps += 1
        new = self.engine._new_instance(self.plan(self.steps))
        self.dispatcher.call(partial(self.engine._nominate, new, beside))

    @precondition(lambda self: self.those(State.LOADING))
    @rule(works=st.booleans())
    def successor_loads(self, works):
        (new,) = self.those(State.LOADING)
        while works and new.dead:
            new.restart()
        new.state, new.error = (State.RUNNING, None) if works else (State.STOPPING, ConfigError())
        self.dispatcher.call(lambda: None)

    @precondition(lambda self: self.those(State.STOPPING))
    @rule()
    def old_workers_exit(self):
        self.those(State.STOPPING)[0].state = State.ENDED
        self.dispatcher.call(lambda: None)

    @precondition(lambda self: self.inputs)
    @rule(pick=st.integers(1, 6))
    def cancel(self, pick):
        request = list(self.inputs)[-pick:][0]
        self.excuse([request], PipelineStopped)
        self.excuse([] if request.id else [request], PipelineFull)
        self.engine.cancel(request)

    @precondition(lambda self: len(self.inputs) > 10)
    @rule(how=st.sampled_from(["drain", "end", "give up"]))
    def stop(self, how):
        if how != "give up":
            self.excuse(self.inputs if how == "end" else [], PipelineStopped)
            self.engine.drain(0 if how == "end" else 600)
        for each in self.short_handed() if how == "give up" else []:
            for stage in {i for i, _ in each.dead} - {worker.stage for worker in each.workers}:
                self.excuse(self.inputs, StageError)
                each.lost.add(stage)
                self.dispatcher.call(partial(each.router.give_up, stage, "it is gone"))

    @invariant()
    def each_request_has_at_most_its_own_result_or_an_error_with_a_cause(self):
        for request, times in self.answers.items():
            assert times == 1 and bool(request.id) != bool(request.refusal)
            if isinstance(request.answer, Result):
                (added,) = set(request.answer[0] - self.inputs[request])
                step, rest = divmod(added, len(self.engine.plan.stages))
                assert not rest and self.least_step[request] <= step <= self.steps
            elif not (isinstance(request.refusal, PipelineStopped) and self.engine.refusal):
                assert type(request.refusal or request.answer) in self.excuses[request]
            assert getattr(request.answer, "id", request.id) == request.id

    @invariant()
    def the_bounds_hold_and_no_slot_has_two_owners(self):
        open_ = [each for each in self.inputs if each.id and each not in self.answers]
        assert len(open_) <= self.bound * len(self.those(State.RUNNING))
        held = [(id(worker.router), slot) for worker in self.workers() for slot in worker.held]
        assert len(held) == len(set(held))

    def settle(self):
        while True:
            if self.dispatcher.copies:
                self.a_copy_ends(last=False)
            elif self.short_handed():
                self.restart()
            elif busy := self.busy():
                self.finish(busy[0])
            elif self.those(State.LOADING):
                self.successor_loads(works=True)
            elif self.those(State.STOPPING):
                self.old_workers_exit()
            else:
                return

    def teardown(self):
        try:
            self.settle()
            self.each_request_has_at_most_its_own_result_or_an_error_with_a_cause()
            assert self.answers.keys() == self.inputs.keys()
            accepted = [each for each in self.inputs if each.id]
            assert sum(self.engine.metrics.requests.values()) == len(accepted)
            assert all(each.router.scheduler.idle for each in self.those(State.RUNNING))
            self.engine.drain(0)
            self.settle()
            assert self.engine._is_empty(), "every instance has let go of its memory"
        finally:
            self.patches.stop()


TestEngine = AnyOrderOfEvents.TestCase
TestEngine.settings = settings(derandomize=True, deadline=None, max_examples=200)
