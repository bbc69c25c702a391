"""A host's share in one instance: the far end of a `HostLink`, in a `stageline worker`.

    links --> slots, and tickets through the gate --> workers --> reports and outputs --> links

Each link and each worker has a thread. Workers on this host hand tickets to each other.
"""

import logging
import select
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from stageline.common.arrays import Array
from stageline.pipeline.core.topology import FEEDBACK, FRONT
from stageline.pipeline.remote.connection import Connection
from stageline.pipeline.remote.frames import Incoming
from stageline.pipeline.remote.gate import TicketGate, Worker
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.load import JoinRequest
from stageline.pipeline.remote.messages import (
    Data,
    Done,
    Gone,
    Idle,
    Ping,
    Try,
    Withdraw,
    data_frame,
    decode,
    encode,
    ping_frame,
)
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.process import WorkerProcess
from stageline.pipeline.worker.protocol import OWN, PARENT, PASSED, Leg, Report, Task, WorkerInit
from stageline.pipeline.worker.slot import Slot

Fill = Callable[[Slot, Sequence[int], int], None]  # it puts these tensors in that region

log = logging.getLogger(__name__)


class Agent:
    """The slots, workers and links that one host has for one instance.

    It ends with its link to the front. Its slots go when the last thread has left them.
    """

    def __init__(self, share: JoinRequest) -> None:
        self.topology, self.number = share.topology, share.machine
        self.ended = threading.Event()
        self._machine = Machine(share.topology, share.machine, share.slots)
        self._gate = TicketGate(share.topology)
        self._lock = threading.Lock()  # for the gate, and for all that follows
        self._users = 1  # of the slots: the agent itself until `close`, and each thread at work
        self._incoming: dict[int, Connection] = {}  # by machine
        self._outgoing: dict[int, Connection] = {}  # to other hosts
        self._workers: dict[Worker, WorkerProcess] = {}
        self._legs = [Leg(0, slot, 0, 0, 0, 0, b"") for slot in range(share.slots)]  # the latest
        self._withdrawn: dict[int, int] = {}  # attempts, by slot
        self._begun = [dict[int, int]() for _ in range(share.slots)]  # attempts, by source
        self._writing = defaultdict[tuple[int, int], threading.Lock](threading.Lock)

    def listen(self, origin: int, link: Connection) -> None:
        """Take what another machine sends, until the link breaks."""
        with suppress(Broken), closing(link), self._using():
            self._register(self._incoming, origin, link)
            log.info("serving %s", link.name)
            try:
                while True:
                    self._take(link, link.receive())
            except (LookupError, ValueError) as error:
                link.close(f"a message cannot be taken: {error!r}")
        if origin == FRONT:
            self.close()

    @contextmanager
    def sending_by(self, machine: int, link: Connection) -> Iterator[None]:
        """Outside this block, what is for that host goes through the front."""
        self._register(self._outgoing, machine, link)
        try:
            yield
        finally:
            with self._lock:
                if self._outgoing.get(machine) is link:
                    del self._outgoing[machine]

    def start(
        self, init: WorkerInit, spawned: Callable[[WorkerProcess], object]
    ) -> tuple[WorkerProcess, Report]:
        """A new worker and its first report. Call it on a thread that outlives that worker."""
        with ExitStack() as stack:
            stack.enter_context(self._using())
            worker = stack.enter_context(closing(WorkerProcess(init, self._machine)))
            with self._lock:
                if earlier := self._workers.get((init.stage, init.replica)):
                    earlier.kill("another has taken its place")
                self._workers[init.stage, init.replica] = worker
            stack.callback(self._forget, init, worker)
            worker.on_log = partial(self._tell_front, init)
            spawned(worker)
            if self.ended.is_set():  # `close` may have missed it
                worker.dismiss()
            if not (loaded := worker.next_report()).error:
                arguments = init, worker, stack.pop_all()
                threading.Thread(target=self._forward_reports, args=arguments, daemon=True).start()
            return worker, loaded

    def close(self) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            self.ended.set()
            for link in *self._incoming.values(), *self._outgoing.values():
                link.close("its pipeline has left")
            for worker in self._workers.values():
                worker.kill("its pipeline has left")
        self._leave()

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            self._check_open()
            self._users += 1
        try:
            yield
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._machine.close()

    def _check_open(self) -> None:
        if self.ended.is_set():
            raise Broken("its pipeline has left")

    def _register(self, links: dict[int, Connection], machine: int, link: Connection) -> None:
        with self._lock:
            self._check_open()
            if machine in links:
                links[machine].close("another has taken its place")
            links[machine] = link

    def _forget(self, init: WorkerInit, worker: WorkerProcess) -> None:
        with self._lock:
            if self._workers.get((init.stage, init.replica)) is worker:
                del self._workers[init.stage, init.replica]

    def _take(self, link: Connection, incoming: Incoming) -> None:
        message = decode(incoming.header)
        if isinstance(message, Data):
            self._store(message, partial(_read, link, incoming))
            return
        if isinstance(message, Ping):
            link.skip()
            links = self._incoming if message.machine == FRONT else self._outgoing
            links[message.machine].send(ping_frame(message.onward, message.pieces))
            return
        inputs = link.read() if incoming.tensors else []
        with self._lock:
            match message:
                case Leg(slot=slot, attempt=attempt):
                    if self._legs[slot].attempt != attempt:
                        self._machine.slots[slot].withdrawn = False
                    self._legs[slot] = message
                    self._gate.hold(message, self._machine.heads(message.route))
                case Withdraw(slot):
                    self._machine.slots[slot].withdrawn = True
                    self._withdrawn[slot] = self._legs[slot].attempt
                    self._gate.spoil(self._legs[slot].attempt, slot)
                case Try(stage, replica, task):
                    self._try_out((stage, replica), Task(task), inputs)
                case Idle(serial, slots):
                    for slot in slots:
                        if max(self._begun[slot].values(), default=0) < serial:
                            self._machine.slots[slot].trim()
            self._release()

    def _store(self, data: Data, fill: Fill) -> None:
        """A link that has stalled in a frame may go on, so the next for that place has to wait."""
        attempt, slot, source, _, problem = data
        tensors, error = self.topology.exports[source][self.number], problem.decode()
        with self._lock:
            writing = self._writing[slot, source]
        with writing:
            with self._lock:
                if attempt <= self._begun[slot].get(source, 0):
                    return
                self._begun[slot][source] = attempt
            try:
                if not error:
                    fill(self._machine.slots[slot], tensors, self._machine.regions[source])
            except (MemoryError, OSError) as shortage:
                error = str(shortage)
            with self._lock:
                if error:
                    self._gate.spoil(attempt, slot, error)
                self._gate.arrive(attempt, slot, source)
                self._release()

    def _release(self) -> None:
        for worker, leg, answer in self._gate.release():
            if answer:
                self._incoming[FRONT].send(encode(Done(*worker, answer.encode())))
            else:
                ticket = self._machine.ticket.pack(
                    leg.serial, leg.slot, leg.task, PARENT, leg.route
                )
                self._machine.post(worker, [ticket])

    def _try_out(self, place: Worker, task: Task, inputs: list[Array]) -> None:
        if worker := self._workers.get(place):
            try:
                worker.try_out(inputs, task)
            except MemoryError as error:
                worker.kill(str(error))

    def _forward_reports(
        self, init: WorkerInit, worker: WorkerProcess, resources: ExitStack
    ) -> None:
        poll = select.poll()
        poll.register(worker.reports, select.POLLIN)
        with resources:
            while not worker.silent.is_set():
                poll.poll()
                for report in worker.receive():
                    self._pass_on(init, worker, report)
            death = worker.finish()
        # Only now, since its successor may follow at once, and reads the same inbox.
        gone = Gone(init.stage, init.replica, init.birth, death.encode())
        self._incoming[FRONT].send(encode(gone))

    def _pass_on(self, init: WorkerInit, worker: WorkerProcess, report: Report) -> None:
        """Other hosts get their tensors first, since the request is waiting there."""
        front, stage, passed = self._incoming[FRONT], init.stage, report.outcome in PASSED
        exports = self.topology.exports[stage] if passed and report.slot != OWN else {}
        if exports and self.topology.ring and stage == len(self.topology.nodes) - 1:
            self._feed_back(self._legs[report.slot])
        for machine, tensors in exports.items():
            if machine != FRONT:
                data = Data(self._legs[report.slot].attempt, report.slot, stage, machine)
                frame = data_frame(data, self._machine.slots[report.slot], tensors)
                self._outgoing.get(machine, front).send(frame, wanted=partial(self._is_live, data))
        try:
            if report.slot == OWN:
                outputs = worker.outputs() if passed else []
            else:
                outputs = list(map(self._machine.slots[report.slot].read, exports.get(FRONT, ())))
            frame = encode(Done(stage, init.replica, report.encode()), outputs)
        except (MemoryError, OSError, ValueError) as error:
            failed = report._replace(error=f"its outputs cannot be sent: {error}", detail="")
            frame = encode(Done(stage, init.replica, failed.encode()))
        front.send(frame)

    def _tell_front(self, init: WorkerInit, line: Report) -> None:
        if front := self._incoming.get(FRONT):
            front.send(encode(Done(init.stage, init.replica, line.encode())))

    def _is_live(self, data: Data) -> bool:
        """A withdrawn request frees its slot at once, so slots do not bound what a link holds."""
        is_latest = self._legs[data.slot].attempt == data.attempt
        return is_latest and self._withdrawn.get(data.slot) != data.attempt

    def _feed_back(self, done: Leg) -> None:
        for leg in [each for each in self._legs if each.follows == done.attempt]:
            result = [self._machine.slots[done.slot].read(self.topology.results[0])]
            for machine in self.topology.exports[FEEDBACK]:
                data = Data(leg.attempt, leg.slot, FEEDBACK, machine)
                if machine == self.number:
                    self._store(data, partial(_write, result))
                elif link := self._outgoing.get(machine):
                    link.send(encode(data, result))


def _read(
    link: Connection, incoming: Incoming, slot: Slot, tensors: Sequence[int], region: int
) -> None:
    link.read_into(slot.reserve_packed(tensors, incoming.tensors, (), region))


def _write(arrays: Sequence[Array], slot: Slot, tensors: Sequence[int], region: int) -> None:
    slot.write(tensors, arrays, (), region)
