"""The hosts of one instance: the front's link to each, and theirs to each other."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial

from stageline.pipeline.core.plan import Host
from stageline.pipeline.remote.frames import Frame
from stageline.pipeline.remote.host_link import HostLink
from stageline.pipeline.remote.host_worker import HostWorker
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.worker.machine import Machine
from stageline.pipeline.worker.protocol import Leg, WorkerInit

_RETRY, _LONGEST_RETRY = 0.5, 30.0  # seconds, before two hosts try to reach each other again

log = logging.getLogger(__name__)


class Hosts:
    """The links to all hosts. One is joined when a worker needs it, and again after a break."""

    def __init__(
        self, here: Machine, sites: Sequence[Host], disturbed: Callable[[int], None]
    ) -> None:
        self._here, self._sites, self._disturbed = here, dict(enumerate(sites, 1)), disturbed
        self._links: dict[int, HostLink] = {}  # by machine; it is replaced, never changed
        self._joining = {machine: threading.Lock() for machine in self._sites}
        self._changed = threading.Condition()
        self._pairs_to_link = here.topology.links
        self._closed = False

    def spawn(self, init: WorkerInit) -> HostWorker:
        return HostWorker(init, partial(self._join, init.topology.nodes[init.stage].machine))

    def start(self, legs: Sequence[Leg]) -> None:
        for link in self._links.values():
            link.start(legs)

    def feed(self, slot: int, attempt: int) -> None:
        for link in self._links.values():
            link.feed(slot, attempt)

    def recall(self, slot: int) -> None:
        for link in self._links.values():
            link.recall(slot)

    def trim(self, free: Sequence[int], serial: int) -> None:
        for link in self._links.values():
            link.trim(free, serial)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for link in self._links.values():
            link.close()

    def _join(self, machine: int) -> HostLink:
        with self._joining[machine]:
            if (link := self._links.get(machine)) and not link.broken:
                return link
            ended = partial(self._disturbed, machine)
            link = HostLink(self._sites[machine], machine, self._here, self._relay, ended)
            with self._changed:
                self._links = self._links | {machine: link}
                self._changed.notify_all()
                pairs, self._pairs_to_link = self._pairs_to_link, []
            if self._closed:
                link.close()
            self._disturbed(machine)  # what was sent to it while it was away is lost
        for pair in pairs:
            name = "stageline-introducer"
            threading.Thread(target=self._keep_linked, args=pair, name=name, daemon=True).start()
        return link

    def _relay(self, machine: int, frame: Frame) -> None:
        if link := self._links.get(machine):
            link.send(frame)

    def _keep_linked(self, origin: int, target: int) -> None:
        """Keep one host linked to another. Whenever it is not, it sends through the front."""
        delay, relaying = _RETRY, False
        while ends := self._await_both(origin, target):
            linked = threading.Event()
            try:
                ends[0].connect(ends[1], linked.set)
            except Broken as error:
                if linked.is_set():
                    self._disturbed(target)
                    delay, relaying = _RETRY, False
                if not (relaying or self._closed or any(end.broken for end in ends)):
                    log.warning("%s; this process relays the tensors meanwhile", error)
                    relaying = True
            with self._changed:
                self._changed.wait_for(lambda: self._closed, delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    def _await_both(self, *machines: int) -> list[HostLink]:
        """The links to these hosts, once none is broken. It returns [] after `close`."""
        with self._changed:
            while not self._closed:
                links = [self._links[each] for each in machines if each in self._links]
                if len(links) == len(machines) and not any(link.broken for link in links):
                    return links
                self._changed.wait()
        return []
