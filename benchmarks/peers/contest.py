"""One workload on every contender, all loaded at once and measured in turns."""

import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.load import Load, streaming
from benchmarks.peers import clients, queues, servers
from benchmarks.peers.cut import cut
from benchmarks.plain import Copies, each_core, right_answer
from benchmarks.rounds import interleave
from benchmarks.served import serving
from benchmarks.workloads import Workload
from stageline.client import Client
from stageline.pipeline import Pipeline

OURS, UNSHARED, LOCAL = "Stageline", "Stageline, one a message", "Stageline in one program"
ECHO, COPIES, QUEUES = "Floor: gRPC echo", "Floor: two free copies", "multiprocessing.Queue"
PEERS = "mosec", "mosec, batched", "Triton", "Triton, batched"

_SHARES = 0.1, 0.3, 0.5, 0.7, 0.9  # of a contender's own rate, for the open loop
_BATCH = 16


@dataclass
class Figures:
    name: str
    rates: dict[str, list[float]]  # by contender and round
    latencies: dict[str, list[float]]
    curves: dict[str, dict[float, list[float]]] = field(default_factory=dict)  # by offered rate


def hold(workload: Workload, config: dict, is_chain: bool, rounds: int, seconds: float) -> Figures:
    print(f"{workload.name}: starting the contenders", file=sys.stderr)
    with ExitStack() as stack:
        loads = _start(stack, workload, config, is_chain)
        for load in loads.values():
            load.rate(0.5)
        rated = dict(loads)
        if not is_chain:
            rated[COPIES] = stack.enter_context(closing(Copies(workload, each_core())))
        figures = Figures(
            workload.name,
            interleave({name: partial(each.rate, seconds) for name, each in rated.items()}, rounds),
            interleave(
                {n: partial(each.latency, seconds / 3) for n, each in loads.items()}, rounds
            ),
        )
        for share in _SHARES:
            print(f"{workload.name}: open loop at {share:.0%}", file=sys.stderr)
            for name in filter(loads.__contains__, (OURS, *PEERS)):
                offered = share * statistics.median(figures.rates[name])
                figures.curves.setdefault(name, {})[offered] = loads[name].under(offered, seconds)
    return figures


def _start(stack: ExitStack, workload: Workload, config: dict, is_chain: bool) -> dict[str, Load]:
    """Batching only saves overhead here, so the peers try it on the chains alone."""
    enter, right = stack.enter_context, right_answer(workload)
    ((name, x),) = workload.request.items()
    specs = cut(workload, config, Path(enter(tempfile.TemporaryDirectory())))
    address = enter(serving(config))
    exchanges = {OURS: streaming(enter(Client(address)), workload.request)}
    if is_chain:
        exchanges[UNSHARED] = clients.unshared(address, name, x, right.shape)
    for peer in PEERS if is_chain else PEERS[::2]:
        kind, _, batched = peer.lower().partition(", ")
        theirs = enter(getattr(servers, kind)(specs, _BATCH if batched else 1))
        exchanges[peer] = getattr(clients, kind)(theirs, name, x, right.shape)
    loads = {each: Load(exchange, right) for each, exchange in exchanges.items()}
    if is_chain:
        loads[ECHO] = Load(clients.echo(enter(servers.echo()), x), x)
        loads[LOCAL] = Load(streaming(enter(Pipeline.from_config(config)), workload.request), right)
        loads[QUEUES] = Load(enter(queues.chained(specs, x)), right)
    return loads
