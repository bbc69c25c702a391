"""The front's end of its link to one host. It lasts as long as the host's share of the instance."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NoReturn, Protocol

from stageline.common.arrays import Array
from stageline.pipeline.core.plan import Host
from stageline.pipeline.core.topology import CALLER, FEEDBACK, FRONT
from stageline.pipeline.remote.frames import Frame, Incoming
from stageline.pipeline.remote.handshake import dial
from stageline.pipeline.remote.host import Control
from stageline.pipeline.remote.link import Broken, as_death
from stageline.pipeline.remote.load import JoinRequest
from stageline.pipeline.remote.messages import (
    DIAL_SECONDS,
    Data,
    Done,
    Gone,
    Idle,
    Ping,
    Withdraw,
    data_frame,
    decode,
    encode,
    greeting,
)
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.protocol import OWN, PASSED, Leg, Report, WorkerInit
from stageline.proto import worker_pb2 as pb
from stageline.proto.credentials import read_authorities, read_token


class Listener(Protocol):
    """What hears of one worker. The link's thread calls it."""

    init: WorkerInit

    def reported(self, report: Report, outputs: list[Array]) -> None: ...

    def ended(self, death: Report) -> None: ...


class HostLink:
    """The connection and the control calls to one host.

    Making it joins the host, or raises Broken. When it breaks, all workers there are dead.
    """

    def __init__(
        self,
        site: Host,
        machine: int,
        here: Machine,
        relay: Callable[[int, Frame], None],
        ended: Callable[[], None],
    ) -> None:
        self.site, self.machine, self.broken = site, machine, False
        self._here, self._relay, self._ended = here, relay, ended
        topology = here.topology
        self._stages = [i for i, node in enumerate(topology.nodes) if node.machine == machine]
        self._imports = {  # what the host needs of this machine, by source
            source: exports[machine]
            for source, exports in topology.exports.items()
            if machine in exports and source in (CALLER, FEEDBACK, *here.stages)
        }
        self._sent: dict[tuple[int, int], int] = {}  # by slot and source: the last attempt
        self._trims_due = 0
        self._listeners: dict[tuple[int, int], Listener] = {}  # by stage and replica
        self._lock = threading.Lock()  # for those, and `broken`
        self._ca = read_authorities(site.ca) if site.ca else None
        with ExitStack() as stack:
            self.control = stack.enter_context(closing(Control(site)))
            share = JoinRequest(topology=topology, machine=machine, slots=len(here.slots))
            self.key = self.control.join(share)
            token, name = read_token(site.token_file), f"the link from this machine to {site}"
            hello = greeting(self.key, FRONT)
            self._connection = dial(site.address, token, self._ca, hello, name, DIAL_SECONDS)
            stack.callback(self._connection.close)
            self.send, self.close = self._connection.send, self._connection.close
            self.control.on_end(lambda: self.close("its worker has hung up"))
            threading.Thread(target=self._receive, name="stageline-host", daemon=True).start()
            stack.pop_all()

    def listen(self, listener: Listener) -> None:
        with self._lock:
            if self.broken:
                raise Broken(f"{self._connection.name} has broken")
            self._listeners[listener.init.stage, listener.init.replica] = listener

    def connect(self, other: "HostLink", on_linked: Callable[[], None]) -> NoReturn:
        """Have the host send straight to another. Raises Broken once it does not."""
        request = pb.ConnectRequest(
            key=self.key,
            machine=other.machine,
            address=other.site.address,
            peer_key=other.key,
            ca=other._ca,
            name=f"the link from {self.site} to {other.site}",
        )
        self.control.connect(request, on_linked)

    def start(self, legs: Sequence[Leg]) -> None:
        """A leg goes after whatever the host needs from here, so none of that is waited for."""
        frames = []
        for leg in legs:
            if not any(leg.route[stage] for stage in self._stages):
                continue
            for source in self._imports:
                if _is_made(source, leg):
                    frames += self._unsent(leg.slot, leg.attempt, source)
            frames.append(encode(leg))
        if frames:
            self._trims_due = 2  # the first only starts the count
            self.send(*frames)

    def feed(self, slot: int, attempt: int) -> None:
        if FEEDBACK in self._imports:
            self.send(*self._unsent(slot, attempt, FEEDBACK))

    def recall(self, slot: int) -> None:
        self.send(encode(Withdraw(slot)))

    def trim(self, free: Sequence[int], serial: int) -> None:
        if self._trims_due:
            self._trims_due -= len(free) == len(self._here.slots)
            self.send(encode(Idle(serial, bytes(free))))

    def _unsent(self, slot: int, attempt: int, source: int) -> list[Frame]:
        if self._sent.get((slot, source)) == attempt:
            return []
        self._sent[slot, source] = attempt
        data = Data(attempt, slot, source, self.machine)
        return [data_frame(data, self._here.slots[slot], self._imports[source])]

    def _receive(self) -> None:
        try:
            while True:
                self._take(self._connection.receive())
        except Broken as error:
            death = as_death(error)
        except Exception as error:  # whatever it was, no worker may be left waiting
            self.close(reason := f"a message cannot be taken: {error!r}")
            death = as_death(Broken(f"{self._connection.name}: {reason}"))
        with self._lock:
            self.broken = True
        self._ended()
        for listener in self._listeners.values():
            listener.ended(death)
        self.control.close()

    def _take(self, incoming: Incoming) -> None:
        match decode(incoming.header):
            case Done(stage, replica, encoded):
                report, listener = Report.decode(encoded), self._listeners.get((stage, replica))
                if listener and report.serial >= listener.init.birth:
                    outputs = self._connection.read() if report.slot == OWN else []
                    listener.reported(self._store(stage, report, incoming), outputs)
            case Gone(stage, replica, birth, encoded):
                if (
                    listener := self._listeners.get((stage, replica))
                ) and listener.init.birth == birth:
                    listener.ended(Report.decode(encoded))
            case Data(machine=machine):
                self._relay(machine, Frame(incoming.header, self._connection.read()))
            case Ping():
                self._connection.skip()
                self._relay(FRONT, Frame(incoming.header))
            case other:
                raise ValueError(f"{type(other).__name__} is for hosts")

    def _store(self, stage: int, report: Report, incoming: Incoming) -> Report:
        """Read a stage's outputs straight into their slot."""
        tensors = self._here.topology.exports[stage].get(FRONT)
        if not tensors or report.slot == OWN or report.outcome not in PASSED or report.error:
            return report
        slot, region = self._here.slots[report.slot], self._here.regions[stage]
        try:
            views = slot.reserve_packed(tensors, incoming.tensors, (), region)
        except (MemoryError, OSError) as error:
            return report._replace(error=f"its outputs cannot be received: {error}")
        self._connection.read_into(views)
        return report


def _is_made(source: int, leg: Leg) -> bool:
    if source == FEEDBACK:
        return not leg.follows
    return source == CALLER or bool(leg.done >> source & 1)
