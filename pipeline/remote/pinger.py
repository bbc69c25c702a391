"""Times trips over the links that a pipeline on some hosts would have. No stage runs for that."""

import itertools
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial

from stageline.pipeline.core.plan import Host
from stageline.pipeline.core.topology import FRONT, Node, Topology
from stageline.pipeline.remote.frames import Frame
from stageline.pipeline.remote.host_link import HostLink
from stageline.pipeline.remote.link import Broken
from stageline.pipeline.remote.messages import Ping, decode, encode, ping_frame
from stageline.pipeline.worker.machine import Machine

Hop = tuple[Host | None, int]  # where to, None being this machine, and with how many pieces


class Pinger:
    """Links to some hosts, joined as an instance joins them, on which any thread may time a trip.

    Making it and timing a trip raise Broken.
    """

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._changed, self._serials = threading.Condition(), itertools.count()
        self._arrived: dict[bytes, float] = {}  # by serial
        self._failure = ""
        self._links: dict[Host, HostLink] = {}
        nodes = (Node((), (), machine=machine) for machine, _ in enumerate(hosts, 1))
        with ExitStack() as stack:
            here = stack.enter_context(closing(Machine(Topology(0, (), tuple(nodes)), FRONT, 0)))
            for machine, host in enumerate(hosts, 1):
                ended = partial(self._fail, f"the link from this machine to {host} has broken")
                link = HostLink(host, machine, here, self._arrive, ended)
                self._links[host] = stack.enter_context(closing(link))
            self.close = stack.pop_all().close

    def connect(self, pairs: Iterable[tuple[Host, Host]]) -> list[tuple[Host, Host]]:
        """Link the first of each pair to the second, all at once. Returns those that could."""
        answers = {pair: queue.SimpleQueue[bool]() for pair in pairs}
        for pair, answer in answers.items():
            threading.Thread(target=self._hold, args=(*pair, answer), daemon=True).start()
        return [pair for pair, answer in answers.items() if answer.get()]

    def time(self, hops: Sequence[Hop]) -> float:
        """The seconds of a trip, whose last hop leads back here."""
        (first, load), serial = hops[0], b"%d" % next(self._serials)
        assert first
        header = encode(Ping(FRONT, 0, serial)).header
        for host, pieces in reversed(hops[1:]):
            header = encode(
                Ping(self._links[host].machine if host else FRONT, pieces, header)
            ).header
        started = time.monotonic()
        self._links[first].send(ping_frame(header, load))
        with self._changed:
            self._changed.wait_for(lambda: serial in self._arrived or self._failure, first.timeout)
            if serial not in self._arrived:
                way = " and ".join(str(host) for host, _ in hops if host)
                raise Broken(self._failure or f"nothing has come back by way of {way}")
            return self._arrived.pop(serial) - started

    def _hold(self, origin: Host, target: Host, answer: queue.SimpleQueue[bool]) -> None:
        linked = threading.Event()

        def on_linked() -> None:
            linked.set()
            answer.put(True)

        try:
            self._links[origin].connect(self._links[target], on_linked)
        except Broken as error:
            if linked.is_set():
                self._fail(str(error))
        finally:
            answer.put(False)

    def _arrive(self, _: int, frame: Frame) -> None:
        now = time.monotonic()
        with self._changed:
            self._arrived[decode(frame.header)[-1]] = now
            self._changed.notify_all()

    def _fail(self, failure: str) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self._changed.notify_all()
