"""An instance's workers, hosts and links in the test's own thread, which says what happens next.

Slots, inboxes, the workers' loop and both ends of each link are the real ones. Processes, threads
and sockets are played.
"""

import threading
from collections import deque
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
from hypothesis import strategies as st

from stageline.pipeline.core.topology import FRONT, Node, Topology
from stageline.pipeline.remote import host_link, hosts
from stageline.pipeline.remote.agent import Agent
from stageline.pipeline.remote.frames import Incoming
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.load import JoinRequest
from stageline.pipeline.remote.messages import Gone, encode
from stageline.pipeline.runtime.supervisor import State
from stageline.pipeline.worker.protocol import Descriptors, Report, WorkerInit
from stageline.pipeline.worker.worker import Worker


@st.composite
def topologies(draw, replicas=(1, 1, 2), machines=(FRONT, FRONT, 1, 2), most=5):
    """Stage i writes tensor i + 1, and reads any before. What no stage reads is a result."""
    nodes, numbers = [], {FRONT: FRONT}
    for i in range(draw(st.integers(1, most))):
        reads = draw(st.just({i}) | st.sets(st.integers(0, i), min_size=1, max_size=3))
        machine = numbers.setdefault(draw(st.sampled_from(machines)), len(numbers))
        nodes.append(Node(tuple(sorted(reads)), (i + 1,), draw(st.sampled_from(replicas)), machine))
    read = {tensor for node in nodes for tensor in node.reads}
    return Topology(1, tuple(t for t in range(1, len(nodes) + 1) if t not in read), tuple(nodes))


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


class PlayedEnd:
    """One end of a link. What it sends waits in `frames`."""

    name = "a link"

    def __init__(self):
        self.frames, self._tensors, self._dropped = deque(), [], False

    def send(self, *frames, wanted=lambda: True):
        self.frames += [(each.header, list(map(np.copy, each.tensors)), wanted) for each in frames]

    def drop_unwanted(self):
        """Returns whether it has dropped the next frame. Some come late, as if already written."""
        self._dropped = not (self._dropped or self.frames[0][2]())
        return self._dropped and self.frames.popleft()

    def take_from(self, other):
        header, self._tensors, _ = other.frames.popleft()
        return Incoming(header, [(each.dtype, each.shape, each.nbytes) for each in self._tensors])

    def read(self):
        return self._tensors

    def read_into(self, views):
        for view, tensor in zip(views, self._tensors, strict=True):
            view[...] = tensor

    def receive(self):
        raise Broken("it has been cut")

    def close(self, reason=""):
        pass


class PlayedWorker:
    """A real worker's loop, and what the front has yet to hear of it."""

    def __init__(self, init, machine, stage, agent):
        self.init, self.agent, self.death, self.running = init, agent, None, True
        self.place, self.reports = (init.stage, init.replica), deque()
        onward = {place: ends[1] for place, ends in machine.inboxes.items()}
        with closing(machine.create_slot()) as own:
            slots = [each.fd for each in (*machine.slots, own)]
            fds = Descriptors(slots, machine.inboxes[self.place][0], onward, -1)
            self._loop = Worker(init, fds, stage, self)

    @property
    def ticket(self):
        return self.running and self._loop._inbox.peek()

    def work(self):
        self._loop.serve_one()

    def die(self, in_a_run):
        death, self.running = Report(0, "dead", error="it died"), False
        if in_a_run:
            serial, slot, *_ = ticket = self._loop._inbox.take()
            self._loop._do(ticket)
            writes = self.init.topology.nodes[self.init.stage].writes
            self._loop._outputs(slot).write([np.full(7, -1) for _ in writes])  # half-way through
            death = death._replace(serial=serial)
        if self.agent:
            gone = Gone(*self.place, self.init.birth, death.encode())
            self.agent._incoming[FRONT].send(encode(gone))
        else:
            self.ended(death)

    def send(self, report):
        if self.agent:
            self.agent._pass_on(self.init, None, report)
        else:
            self.reports.append(report)

    def reported(self, report, outputs):
        self.reports.append(report)

    def ended(self, death):
        self.death = self.death or death


class PlayedSupervisor:
    """The workers and hosts of one instance. `events` are all that can happen without a fault."""

    def __init__(self, load, router, services, warm_up=None, *_):
        router.batch_by(warm_up and warm_up.batching)
        self.router, self.state, self.error = router, State.PARKED, None
        self.stages = [[SimpleNamespace(ready=None)] for _ in router.plan.stages]
        self.workers, self.dead, self.lost = [], [], set()
        self.agents, self.wires = {}, {}  # the second by both machines: who sends, and who takes
        self._load, self._call, self._noticed = load, services.dispatcher.call, deque()

    def start(self, on_trial):
        self.state = State.LOADING if on_trial else State.RUNNING
        counts = enumerate(self.router.plan.replica_counts)
        self.dead = [(i, replica) for i, count in counts for replica in range(count)]

    def hurry(self):
        pass

    def stop(self):
        self.state = State.ENDED if self.state in (State.PARKED, State.ENDED) else State.STOPPING
        while self.agents:
            self.agents.popitem()[1].close()

    def events(self):
        events = [partial(self._carry, *wire) for wire in self.wires.values() if wire[0].frames]
        events += [worker.work for worker in self.workers if worker.ticket]
        events += [partial(self._hear, w) for w in self.workers if w.reports or w.death]
        return events + [lambda: self._noticed.popleft()()] * bool(self._noticed)

    def restart(self):
        stage, replica = self.dead.pop(0)
        if stage in self.lost:
            return
        mesh, topology = self.router.mesh, self.router.topology
        init = WorkerInit(None, None, topology, stage, replica, next(mesh.serials))
        number = topology.nodes[stage].machine
        link = number != FRONT and self._join(number)
        agent = self.agents.get(number)
        machine = agent._machine if agent else mesh._here
        worker = PlayedWorker(init, machine, self._load(self.router.plan.stages[stage]), agent)
        if link:
            link.listen(worker)
        self.workers.append(worker)
        self._call(partial(self.router.attach, stage, replica))

    def link_hosts(self):
        for origin, target in self.router.topology.links:
            if {origin, target} <= self.agents.keys() and (origin, target) not in self.wires:
                self.agents[origin]._outgoing[target] = ours = PlayedEnd()
                theirs = PlayedEnd()
                self.wires[origin, target] = (
                    ours,
                    theirs,
                    partial(self.agents[target]._take, theirs),
                )

    def cut(self, origin, target):
        """Between hosts. What is sent before the first one notices is lost too."""
        self._noticed.append(partial(self.router.mesh._hosts._disturbed, target))
        del self.wires[origin, target], self.agents[origin]._outgoing[target]

    def lose_host(self, number):
        for ends in [ends for ends in self.wires if number in ends and FRONT not in ends]:
            self.cut(*ends)
        del self.wires[FRONT, number], self.wires[number, FRONT]
        (agent := self.agents.pop(number)).close()
        for worker in self.workers:
            worker.running &= worker.agent is not agent
        self.router.mesh._hosts._links[number]._receive()

    def _join(self, number):
        ours, theirs, new = PlayedEnd(), PlayedEnd(), number not in self.agents
        no_threads = Mock(wraps=threading, Thread=Mock())
        with ExitStack() as stack:
            stack.enter_context(patch.object(hosts, "threading", no_threads))
            played = {"Control": Mock(), "read_token": Mock(), "greeting": Mock()}
            played |= {"threading": no_threads, "dial": Mock(return_value=ours)}
            stack.enter_context(patch.multiple(host_link, **played))
            link = self.router.mesh._hosts._join(number)
        if new:
            slots, topology = len(self.router.slots), self.router.topology
            agent = Agent(JoinRequest(topology=topology, machine=number, slots=slots))
            self.agents[number], agent._incoming[FRONT] = agent, theirs
            self.wires[FRONT, number] = ours, theirs, partial(agent._take, theirs)
            self.wires[number, FRONT] = theirs, ours, link._take
        return link

    def _carry(self, sender, receiver, take):
        if not sender.drop_unwanted():
            take(receiver.take_from(sender))

    def _hear(self, worker):
        if reports := [worker.reports.popleft() for _ in worker.reports.copy()]:
            self._call(partial(self.router.on_reports, *worker.place, reports))
        else:
            self.workers.remove(worker)
            self.dead.append(worker.place)
            self._call(partial(self.router.detach, *worker.place, worker.death, float("inf")))
