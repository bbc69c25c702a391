"""Hosts as network namespaces with one core each, and links that can be slow or cut.

This process is the front, and has to be in a namespace with only loopback: see `isolate`. Every two
machines share a veth pair. To be delayed, dropped or refused, their packets are routed into a TUN
device of the delay line instead.
"""

import fcntl
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import combinations, cycle
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks import delay_line

DELAYS = 0, 1, 10  # milliseconds, one way

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_CLOSED_PORT = 9


class Machine(NamedTuple):
    name: str
    address: str
    pid: int  # of a process in its namespace
    cores: tuple[int, ...]

    def command(self, *arguments: object) -> list[str]:
        """To run them on this machine, in the very process that is started."""
        there = "nsenter", "--target", self.pid, "--net"
        cores = "taskset", "--cpu-list", ",".join(map(str, self.cores))
        return [*map(str, (*there, *cores, *arguments))]

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has got from other machines so far, and sent to them."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()[2:]
        rows = [line.split(":")[1].split() for line in lines if "lo:" not in line]
        return sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows)

    def ip(self, *commands: str) -> None:
        script = "\n".join(commands)
        subprocess.run(self.command("ip", "-batch", "-"), input=script, text=True, check=True)


class Network(NamedTuple):
    front: Machine
    hosts: list[Machine]
    delay: float  # milliseconds, one way

    @contextmanager
    def cut(self, one: Machine, other: Machine, how: Literal["drop", "refuse"]) -> Iterator[None]:
        """Their packets vanish, or are answered with a TCP reset, until the block ends."""
        _route(one, other, how)
        try:
            yield
        finally:
            self.join(one, other)

    def join(self, one: Machine, other: Machine) -> None:
        _route(one, other, "delay" if self.delay else None)

    def round_trip(self) -> float:
        """In seconds, measured from the front to the refusal of a host's closed port."""
        times = []
        for _ in range(25):
            with socket.socket() as probe:
                began = time.monotonic()
                probe.connect_ex((self.hosts[0].address, _CLOSED_PORT))
                times.append(time.monotonic() - began)
        return statistics.median(times)

    def describe(self) -> str:
        return f"{self.delay:g} ms one way; a round trip measures {self.round_trip() * 1e3:.2f} ms"


@contextmanager
def network(hosts: int = 2, delay: float = 0) -> Iterator[Network]:
    """The hosts take this process's cores in turn, and the front may use any."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        machines = [front := Machine("front", "10.77.0.1", os.getpid(), tuple(cores))]
        for i, core in zip(range(hosts), cycle(cores)):
            pid = stack.enter_context(_namespace())
            machines.append(Machine(f"host{i}", f"10.77.0.{i + 2}", pid, (core,)))
        devices = {}
        for machine in reversed(machines):  # a device is made here, so the front's names come last
            machine.ip("link set lo up", f"address replace {machine.address}/32 dev lo")
            devices[machine.address] = {
                fate: stack.enter_context(_tun(fate, front, machine))
                for fate in ("delay", "drop", "refuse")
            }
        fds = [fd for own in devices.values() for fd in own.values()]
        line = sys.executable, "-I", delay_line.__file__, str(delay / 1000), json.dumps(devices)
        stack.enter_context(subprocess.Popen(line, stdin=subprocess.PIPE, pass_fds=fds))
        made = Network(front, machines[1:], delay)
        for one, other in combinations(machines, 2):
            stack.enter_context(_veth(one, other))
            made.join(one, other)
        yield made


@contextmanager
def _namespace() -> Iterator[int]:
    command = "unshare", "--net", "sh", "-c", "echo && exec cat"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder.pid


@contextmanager
def _tun(name: str, front: Machine, owner: Machine) -> Iterator[int]:
    with Path("/dev/net/tun").open("r+b", buffering=0) as device:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
        front.ip(f"link set {name} netns {owner.pid}")
        owner.ip(f"link set {name} mtu {delay_line.MTU} up")
        yield device.fileno()


@contextmanager
def _veth(one: Machine, other: Machine) -> Iterator[None]:
    """Each end is named for the machine that it leads to."""
    one.ip(f"link add {other.name} type veth peer name {one.name} netns {other.pid}")
    try:
        for here, there in (one, other), (other, one):
            here.ip(f"link set {there.name} mtu {delay_line.MTU} up")
        yield
    finally:
        one.ip(f"link delete {other.name}")


def _route(one: Machine, other: Machine, device: str | None) -> None:
    for here, there in (one, other), (other, one):
        here.ip(f"route replace {there.address} dev {device or there.name} src {here.address}")
