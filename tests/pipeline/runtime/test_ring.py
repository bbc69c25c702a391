"""Generation on hosts alone, where tokens go round by themselves, under any order of events."""

import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from stageline.pipeline import Result
from stageline.pipeline.config.configure import configure
from stageline.pipeline.core.plan import Device, Host, Part, Placement, Plan, StagePlan, TensorSpec
from stageline.pipeline.core.topology import FRONT
from stageline.pipeline.generation.scheduler import Grouping, Shaping
from stageline.pipeline.runtime.generation import Generation, GenerationLoop
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.runtime.tracker import RequestTracker, StepTracker
from stageline.pipeline.stages.stage import Ran
from stageline.pipeline.stages.step import NOTHING, Action, Step
from tests.support.played import PlayedDispatcher, PlayedSupervisor
from tests.support.tokens import CONTEXT, TokenStage, continued, sequence

PLACES = 5


def decoder(machines):
    """Each stage hands on its step's tokens, and what it makes of them."""
    part, stages = Part("", [], [], holding=Mock()), []
    for i, machine in enumerate(machines):
        placement = Placement(Device("cpu", site=Host(f"h:{machine}", Path())), [0])
        stages.append(StagePlan(f"s{i}", part, [placement], [0, 2 * i + 1], [2 * i + 2, 2 * i + 3]))
    spec = TensorSpec("", NOTHING.dtype, None)
    return Plan("p", (spec, spec), (spec,), (2 * len(machines),), tuple(stages))


class Ring:
    def __init__(self, machines):
        config = configure({"model": "m.onnx", "generate": {"max_sequences": PLACES}})
        plan = decoder(machines)
        metrics, self.rows = (
            Metrics(plan),
            Grouping.of(plan.replica_counts, PLACES).rows,
        )
        self.tracker = RequestTracker(metrics)
        self.dispatcher = PlayedDispatcher(lambda: self.loop.advance(time.monotonic(), False), None)
        services = Services(config, self.dispatcher, self.tracker, metrics, Mock())
        self.router = Router(plan, services._replace(tracker=StepTracker(metrics)))
        self.loop = GenerationLoop(self.router, services, lambda: Shaping(CONTEXT, chunk=4))
        self.world = PlayedSupervisor(self.load, self.router, services)
        self.world.start(on_trial=False)
        self.mend()

    def load(self, stage):
        cache = TokenStage(self.rows)

        def run(inputs, outputs, upcoming):
            step = Step.decode(inputs[0])
            step = step if step.action is Action.FREE else step.fed(inputs[1])
            tokens = cache.run(step) or []
            outputs.write(
                [np.array(tokens, int), np.array([own[-1] for own in step.tokens if own], int)]
            )
            return Ran("eager")

        return SimpleNamespace(run=run)

    def mend(self):
        while self.world.dead:
            self.world.restart()
        self.world.link_hosts()

    def ask(self, prompt, count):
        generation = Generation((), Mock(), progress=sequence(prompt, count), on_token=Mock())
        self.dispatcher.call(lambda: self.loop.admit(generation))
        return generation

    def close(self):
        self.world.stop()
        self.router.close()


class AnyOrderOfEvents(RuleBasedStateMachine):
    @initialize(machines=st.lists(st.integers(1, 3), min_size=1, max_size=3))
    def begin(self, machines):
        self.ring, self.asked, self.faults = Ring(machines), {}, 0
        self.world, scheduler = self.ring.world, self.ring.loop._scheduler
        self.replay = scheduler.replay = Mock(wraps=scheduler.replay)

    @precondition(lambda self: self.ring.loop.has_room)
    @rule(new=st.lists(st.integers(0, 9), min_size=1, max_size=9), count=st.integers(1, 40))
    def ask(self, new, count):
        earlier = [each.progress.tokens for each in self.asked if each.answer is not None]
        prompt = (earlier[-1][:50] if earlier and new[0] % 2 else []) + new
        self.asked[self.ring.ask(prompt, count)] = continued(prompt, count)

    @rule(picks=st.lists(st.integers(0, 7), min_size=1, max_size=5), times=st.integers(1, 30))
    def things_take_their_course(self, picks, times):
        for pick in picks * times:
            if events := self.world.events():
                events[pick % len(events)]()

    @precondition(lambda self: self.ring.tracker.open)
    @rule(pick=st.integers(0, 4))
    def a_reader_leaves(self, pick):
        generation = [each for each in self.asked if each.answer is None][: pick + 1][-1]
        self.ring.dispatcher.call(lambda: self.ring.tracker.cancel(generation))
        del self.asked[generation]

    @precondition(lambda self: self.faults < 3)
    @rule(pick=st.integers(0, 20), in_a_run=st.booleans())
    def something_breaks(self, pick, in_a_run):
        self.faults += 1
        things = [*(each for each in self.world.workers if each.running), *self.world.wires, None]
        match things[pick % len(things)]:
            case (origin, target) if FRONT in (origin, target):
                self.world.lose_host(max(origin, target))
            case (origin, target):
                self.world.cut(origin, target)
            case worker if worker:
                worker.die(in_a_run and worker.ticket)

    @rule()
    def all_come_back(self):
        self.ring.mend()

    def teardown(self):
        while self.world.dead or self.world.events():
            self.ring.mend()
            self.things_take_their_course([0], 1)
        for generation, tokens in self.asked.items():
            if isinstance(generation.answer, Result):
                assert generation.progress.tokens == tokens
            else:
                assert self.faults > 1 and "for the second time" in str(generation.answer)
        assert self.ring.router.scheduler.idle and (self.faults or not self.replay.called)
        self.ring.close()


TestRing = AnyOrderOfEvents.TestCase
TestRing.settings = settings(derandomize=True, deadline=None, max_examples=100)


def test_a_token_reaches_the_first_stage_while_the_front_hears_nothing():
    ring = Ring([1, 2])
    generation = ring.ask([1, 2], 20)
    while len(generation.progress.tokens) < 3:
        ring.world.events()[0]()
    first, runs = ring.world.workers[0], []
    first.work = lambda work=first.work: runs.append(work())
    del ring.world.wires[1, FRONT], ring.world.wires[2, FRONT]
    while events := ring.world.events():
        events[0]()
    assert len(runs) == 2 and len(generation.progress.tokens) == 3
    ring.close()
