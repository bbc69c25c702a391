"""Two stages on two hosts, against the three bare gRPC transfers that their tensor needs.

The stages each add 1. The transfers go from this process to one host, to the other, and back.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.isolation import isolate
from benchmarks.load import IN_FLIGHT, Load, calling, streaming
from benchmarks.network import DELAYS, Network, network
from benchmarks.peers.ring import ring
from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workers import Workers, workers
from benchmarks.workloads import SHAPES, Workload, chain, chain_config
from stageline.pipeline import Pipeline

LONE, FULL = "One at a time", f"{IN_FLIGHT} in flight"
TARGETS = {("small", LONE): "0.5x or more", ("large", FULL): "0.6x or more"}


def compare(
    net: Network, hosts: Workers, workload: Workload, rounds: int, seconds: float
) -> dict[str, list[list[float]]]:
    """Our requests a second in each round, and the transfers'. A lone one's is by its median."""
    (x,), right = workload.request.values(), right_answer(workload)
    config = hosts.hosting(chain_config(workload, stages=2))
    with Pipeline.from_config(config) as pipeline, ring(net, x) as transfers:
        lone = Load(calling(pipeline, workload.request), right)
        full, bare = Load(streaming(pipeline, workload.request), right), Load(transfers, x)
        for load in full, bare:
            load.rate(seconds)  # which opens TCP's and HTTP/2's windows
        ways = {
            LONE: [lambda load=load: 1 / load.latency(seconds / 2) for load in (lone, bare)],
            FULL: [partial(load.rate, seconds) for load in (full, bare)],
        }
        return {
            way: [*interleave({"ours": ours, "theirs": theirs}, rounds).values()]
            for way, (ours, theirs) in ways.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="for each contender in a round")
    parser.add_argument("--only", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--delays", type=float, nargs="+", default=DELAYS, help="ms, one way")
    options = parser.parse_args()
    use_two_cores()
    isolate()
    for delay in options.delays:
        with (
            tempfile.TemporaryDirectory() as folder,
            network(delay=delay) as net,
            workers(net) as hosts,
        ):
            columns = "Work", "Load", "Stageline", "Bare gRPC", "Of its speed", "Target"
            table = Table(*columns, title=net.describe())
            for size in options.only:
                workload = chain(SHAPES[size], Path(folder), stages=2)
                figures = compare(net, hosts, workload, options.rounds, options.seconds)
                for way, rates in figures.items():
                    medians = map(statistics.median, rates)
                    cells = (f"{1e3 / m:.2f} ms" if way == LONE else f"{m:,.0f}/s" for m in medians)
                    target = "" if delay else TARGETS.get((size, way), "")
                    table.add_row(workload.name, way, *cells, ratio(*rates), target)
        Console(width=120).print(table)


if __name__ == "__main__":
    main()
