"""The promise, for any graph of stages on any machines, under any order of events."""

from collections import Counter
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
from stageline.pipeline.core.batching import Batching
from stageline.pipeline.core.plan import Device, Host, Part, Placement, Plan, StagePlan, TensorSpec
from stageline.pipeline.core.topology import FRONT
from stageline.pipeline.runtime import engine
from stageline.pipeline.runtime.instance import Handover
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.supervisor import State
from stageline.pipeline.runtime.version import Outdated, Version
from stageline.pipeline.stages.stage import Ran
from tests.support.played import PlayedDispatcher, PlayedSupervisor, topologies

ROW, REQUEST = 10**4, 10**5  # a value tells its request and its row, and below that a sum


def summing(step, topology):
    """A plan in which each stage adds `step` to the sum of its inputs' sums."""
    stages = []
    for i, node in enumerate(topology.nodes):
        site = None if node.machine == FRONT else Host(f"h:{node.machine}", Path())
        replicas = [Placement(Device("cpu", site=site), [0])] * node.replicas
        part = Part(str(step), [], [])
        stages.append(StagePlan(f"s{i}", part, replicas, [*node.reads], [*node.writes]))
    outputs = [TensorSpec(str(each), np.dtype(np.int64), (None,)) for each in topology.results]
    return Plan("p", (outputs[0],), tuple(outputs), topology.results, tuple(stages))


def add(inputs, step):
    assert all(np.array_equal(each // ROW, inputs[0] // ROW) for each in inputs)
    return inputs[0] // ROW * ROW + sum(each % ROW for each in inputs) + step


def expected(topology, x, step, wanted):
    tensors = [x]
    for node in topology.nodes:
        tensors.append(add([tensors[each] for each in node.reads], step))
    return [tensors[each].tolist() for each in map(int, wanted or topology.results)]


class AnyOrderOfEvents(RuleBasedStateMachine):
    @initialize(
        topology=topologies(machines=[FRONT]) | topologies() | topologies(machines=[1, 2, 3]),
        depth=st.integers(1, 3),
        batch=st.sampled_from([0, 0, 2, 3]),
    )
    def begin(self, topology, depth, batch):
        self.patches = patch.multiple(
            engine,
            Dispatcher=PlayedDispatcher,
            Supervisor=self.supervise,
            RuntimeThread=Mock(),
        )
        self.patches.start()
        keys = {"batching": {"max_size": batch}} if batch else {}
        config = configure({"model": "m.onnx", "queue": {"depth": depth}} | keys)
        self.topology, self.plan = topology, partial(summing, topology=topology)
        self.supervisors, self.steps, self.failing = [], 0, False
        warm_up = Mock(batching=Batching(batch, 0, [0], [0] * 5) if batch else None)
        with patch("stageline.pipeline.runtime.version.WarmUp", return_value=warm_up):
            self.engine = engine.Engine(Version.of(self.plan(1), config, [], Mock()), Mock())
        self.dispatcher = self.engine._dispatcher
        self.switch(beside=True)
        self.successor_loads(works=True)
        self.bound = self.engine.capacity + depth * batch
        self.inputs, self.answers = {}, Counter()  # by request
        self.least_step = {}  # by request: of the plan that served when it was submitted
        self.excuses = {}  # by request: the errors that it may get
        self.deaths = Counter()  # by request

    def supervise(self, *arguments):
        self.supervisors.append(PlayedSupervisor(self.load, *arguments))
        return self.supervisors[-1]

    def load(self, stage):
        def run(inputs, outputs, upcoming):
            self.last_run = owners = self.owners(inputs[0])
            if self.failing:
                self.excuse(owners if len(owners) == 1 else [], StageError)
                raise RuntimeError("bad luck")
            outputs.write([add(inputs, int(stage.part.path))])
            return Ran("eager")

        return SimpleNamespace(run=run)

    def those(self, state):
        return [each for each in self.supervisors if each.state is state]

    def workers(self):
        return [w for each in self.those(State.RUNNING) for w in each.workers if w.running]

    def busy(self):
        return [worker for worker in self.workers() if worker.ticket]

    def events(self):
        return [event for each in self.those(State.RUNNING) for event in each.events()]

    def wires(self):
        return [(each, ends) for each in self.those(State.RUNNING) for ends in each.wires]

    def short_handed(self):
        return [each for each in self.those(State.RUNNING) if each.dead]

    def owners(self, tensor):
        numbers = set(tensor // REQUEST)
        return [request for request, x in self.inputs.items() if x[0] // REQUEST in numbers]

    def excuse(self, requests, error):
        for request in requests:
            self.excuses[request].add(error)

    @rule(
        sizes=st.lists(st.integers(1, 4), min_size=1, max_size=4),
        patient=st.booleans(),
        only=st.none() | st.integers(0, 4),
    )
    def submit(self, sizes, patient, only=None):
        def count(request):
            self.answers.update([request])

        for rows in sizes:
            x = REQUEST * len(self.inputs) + ROW * np.arange(rows)
            request = Request([x], on_answer=count, on_refusal=count)
            if only is not None:
                request.wanted = (str(self.topology.results[only % len(self.topology.results)]),)
            self.inputs[request], self.excuses[request] = x, set()
            self.excuse([request] if request.wanted else [], Outdated)
            self.least_step[request] = int(self.engine.plan.stages[0].part.path)
            self.engine.submit(request, self.engine.version)
            if not patient:
                self.excuse([request], PipelineFull)
                self.engine.withdraw(request)

    @precondition(lambda self: self.events())
    @rule(picks=st.lists(st.integers(0, 7), min_size=1, max_size=5), times=st.integers(1, 4))
    def things_take_their_course(self, picks, times):
        for pick in picks * times:
            if events := self.events():
                events[pick % len(events)]()

    @precondition(lambda self: self.busy())
    @rule(pick=st.integers(0, 5))
    def some_run_fails(self, pick):
        self.failing = True
        self.busy()[pick % len(self.busy())].work()
        self.failing = False

    @precondition(lambda self: self.workers())
    @rule(pick=st.integers(0, 5), in_a_run=st.booleans())
    def some_worker_dies(self, pick, in_a_run):
        among = (in_a_run and self.busy()) or self.workers()
        worker, self.last_run = among[pick % len(among)], []
        worker.die(in_a_run and worker.ticket)
        self.suspect(self.inputs if worker.agent else self.last_run)

    def suspect(self, requests):
        self.deaths.update(list(requests))
        self.excuse([each for each in requests if self.deaths[each] >= 2], StageError)

    @precondition(lambda self: self.wires())
    @rule(pick=st.integers(0, 9))
    def some_link_breaks(self, pick):
        supervisor, ends = self.wires()[pick % len(self.wires())]
        if FRONT in ends:
            for _ in supervisor.workers:  # the front may blame a request for each of them
                self.suspect(self.inputs)
            supervisor.lose_host(max(ends))
        else:
            supervisor.cut(*ends)

    @precondition(lambda self: self.wires())
    @rule()
    def hosts_reach_each_other(self):
        self.wires()[0][0].link_hosts()

    @precondition(lambda self: self.short_handed())
    @rule()
    def restart(self):
        self.short_handed()[0].restart()

    @rule()
    def copies_become_slow_or_quick(self):
        self.dispatcher.slow = not self.dispatcher.slow

    @precondition(lambda self: self.dispatcher.copies)
    @rule(last=st.booleans())
    def a_copy_ends(self, last):
        copies = self.dispatcher.copies
        self.dispatcher.call(copies.pop() if last else copies.popleft())

    @precondition(lambda self: self.engine._rollout.settled)
    @rule(beside=st.booleans(), evacuates=st.booleans())
    def switch(self, beside, evacuates=False):
        self.steps += not evacuates
        plan = self.engine.plan if evacuates else self.plan(self.steps)
        new = self.engine._new_instance(self.engine.version.with_weights(plan))
        handover = Handover(beside, evacuates=evacuates)
        self.dispatcher.call(partial(self.engine._nominate, new, handover))

    @precondition(lambda self: self.those(State.LOADING))
    @rule(works=st.booleans())
    def successor_loads(self, works):
        (new,) = self.those(State.LOADING)
        while works and new.dead:
            new.restart()
        new.link_hosts()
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
            for stage in {i for i, _ in each.dead} - {worker.place[0] for worker in each.workers}:
                self.excuse(self.inputs, StageError)
                each.lost.add(stage)
                self.dispatcher.call(partial(each.router.give_up, stage, "it is gone"))

    @invariant()
    def each_request_has_at_most_its_own_result_or_an_error_with_a_cause(self):
        for request, times in self.answers.items():
            assert times == 1 and bool(request.id) != bool(request.refusal)
            if isinstance(request.answer, Result):
                steps, x = range(self.least_step[request], self.steps + 1), self.inputs[request]
                answer = [request.answer[i].tolist() for i in range(len(request.answer))]
                assert answer in [
                    expected(self.topology, x, step, request.wanted) for step in steps
                ]
            elif not (isinstance(request.refusal, PipelineStopped) and self.engine.refusal):
                assert type(request.refusal or request.answer) in self.excuses[request]
            assert getattr(request.answer, "id", request.id) == request.id

    @invariant()
    def the_bound_holds(self):
        open_ = [each for each in self.inputs if each.id and each not in self.answers]
        assert len({*open_} - {*self.engine._waiting}) <= self.bound * len(
            self.those(State.RUNNING)
        )

    def settle(self):
        while True:
            if self.dispatcher.copies:
                self.a_copy_ends(last=False)
            elif self.short_handed():
                self.restart()
            elif events := self.events():
                events[0]()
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
