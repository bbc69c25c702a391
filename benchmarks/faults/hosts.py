"""Clients check every answer of stages on two hosts, while processes die and links are cut."""

import os
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Literal

from benchmarks.faults.jobs import Work
from benchmarks.network import Machine, Network, network
from benchmarks.workers import Worker, Workers, workers
from tests.support.observe import alive, children, descriptors, pids, resident_bytes
from tests.support.serving import Server, check_tracebacks

_CLIENTS = 8
_PATIENCE = 120  # seconds
_LONG = 25  # seconds, which outlast the silence that ends a connection
_GROWTH = 1.1  # of resident memory, which slots and an allocator's spare pages explain

Fault = tuple[str, Callable[[], None]]
Usage = dict[str, tuple[int, int]]  # each machine's resident bytes and descriptors


class Clients:
    """Threads that do one job after another, and count them."""

    def __init__(self, server: Server, work: Work) -> None:
        self.ids: list[int] = []
        self._work, self._jobs = work, [0] * _CLIENTS
        self._own = [(server.client(), random.Random(turn)) for turn in range(_CLIENTS)]
        self._calls: list[Future[None]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        threads, over = ThreadPoolExecutor(_CLIENTS), threading.Event()
        self._calls = [threads.submit(self._repeat, turn, over) for turn in range(_CLIENTS)]
        try:
            yield
        finally:
            over.set()
            threads.shutdown(wait=False)  # one that hangs ends with its client
        for call in self._calls:
            call.result(_PATIENCE)

    def finish(self, jobs: int) -> None:
        """Wait until each has done so many more."""
        wanted = [done + jobs for done in self._jobs]

        def finished() -> bool:
            for call in filter(Future.done, self._calls):
                call.result()
            return all(done >= own for done, own in zip(self._jobs, wanted, strict=True))

        _until(finished, "a client got no answer")

    def _repeat(self, turn: int, over: threading.Event) -> None:
        while not over.is_set():
            self.ids.extend(self._work.job(*self._own[turn]))
            self._jobs[turn] += 1


def on_hosts(folder: Path, make: Callable[[Path], Work], rounds: int) -> dict[str, object]:
    """There are two rounds or more, since what the first half leaves is the measure of growth."""
    work, rounds = make(folder), max(rounds, 2)
    with network() as net, workers(net) as hosts:
        with closing(Server(folder, hosts.hosting(work.config, work.places))) as server:
            logs = [server.log, *(host.log for host in hosts)]
            try:
                figures = _run(work, net, hosts, server.ready(), rounds)
            except Exception as error:
                for log in logs:
                    error.add_note(f"\nThe end of {log.name}:\n{log.read_text()[-3000:]}")
                raise
        for log in logs:
            check_tracebacks(log.read_text())
    return figures


def _run(work: Work, net: Network, hosts: Workers, server: Server, rounds: int) -> dict:
    admin, clients, chance = server.client(), Clients(server, work), random.Random(0)
    parents = {"Server": server} | {host.host.name.capitalize(): host for host in hosts}
    strength, began = len(pids(admin)), time.monotonic()
    waits, usage, shares = defaultdict[str, list[float]](list), list[Usage](), []

    def whole() -> bool:
        return sum(map(alive, pids(admin))) == strength

    def rest() -> None:
        """After the same load each time, so that new workers have grown as the old ones had."""
        before = [sum(machine.traffic()) for machine in (net.front, *net.hosts)]
        with clients.running():
            clients.finish(5)
        front, *others = (
            sum(m.traffic()) - b for m, b in zip((net.front, *net.hosts), before, strict=True)
        )
        shares.append(1 - 2 * front / (front + sum(others)))
        usage.append({name: _usage(parent.process.pid) for name, parent in parents.items()})

    rest()
    for turn in range(rounds):
        with clients.running():
            for name, inflict in _faults(net, hosts, partial(pids, admin), chance, turn, rounds):
                print(f"Round {turn + 1}: {name}", file=sys.stderr)
                time.sleep(chance.uniform(0, 0.2))
                inflict()
                mended = time.monotonic()
                clients.finish(1)
                waits[name].append(time.monotonic() - mended)
                clients.finish(1)  # the first may have been all but done before the fault
                _until(whole, "a worker was not replaced")
        rest()

    doubled = [id for id, times in Counter(clients.ids).items() if times > 1]
    assert not (work.numbered and doubled), f"the results {doubled} came twice"
    figures = {"Right, and once": len(clients.ids), "Seconds": round(time.monotonic() - began)}
    for name, own in sorted(waits.items()):
        figures[name] = f"{len(own)} times; then every client ended a job within {max(own):.1f} s"
    figures["Of all bytes, from host to host"] = ", ".join(f"{each:.0%}" for each in shares)
    grown = []
    for name in parents:
        memory, files = zip(*(each[name] for each in usage), strict=True)
        figures[f"{name}: MiB"] = ", ".join(str(each >> 20) for each in memory)
        figures[f"{name}: descriptors"] = ", ".join(map(str, files))
        settled = max(memory[: rounds // 2 + 1])  # by then, every slot has had a large request
        grown += [name] * (memory[-1] > settled * _GROWTH or files[-1] > max(files[:2]))
    assert not grown, f"{grown} grew: {figures}"
    return figures


def _faults(
    net: Network,
    hosts: Workers,
    find_workers: Callable[[], list[int]],
    chance: random.Random,
    turn: int,
    rounds: int,
) -> list[Fault]:
    """One round's. Hosts are killed only in the first half, so that their leaks can add up."""

    def kill_worker() -> None:
        with suppress(ProcessLookupError):  # the last cut may have ended it by now
            os.kill(chance.choice(find_workers()), signal.SIGKILL)

    def kill_host(host: Worker) -> None:
        host.kill()
        time.sleep(chance.uniform(0, 1))
        host.start()

    def cut(ends: tuple[Machine, Machine], how: Literal["drop", "refuse"], long: bool) -> Fault:
        def inflict() -> None:
            with net.cut(*ends, how):
                time.sleep(_LONG if long else chance.uniform(0.1, 2))

        link = "the server and a host" if net.front in ends else "the hosts"
        length = f"for {_LONG} s" if long else "briefly"
        return f"The link between {link} {how}s packets {length}", inflict

    links = [*combinations([*net.hosts, net.front], 2)]
    faults = [("A worker is killed", kill_worker)] * 4
    faults += [cut(ends, how, long=False) for ends in links for how in ("drop", "refuse")]
    faults.append(cut(links[turn % len(links)], "drop", long=True))
    if turn < rounds / 2:
        faults += [("A `stageline worker` is killed", partial(kill_host, host)) for host in hosts]
    return chance.sample(faults, len(faults))


def _usage(pid: int) -> tuple[int, int]:
    """Of a process and its descendants."""
    with suppress(FileNotFoundError, ProcessLookupError):
        parts = (resident_bytes(pid), descriptors(pid)), *map(_usage, children(pid))
        return sum(part[0] for part in parts), sum(part[1] for part in parts)
    return 0, 0


def _until(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{failure} in {_PATIENCE} s")
        time.sleep(0.05)
