"""What a lone `infer` costs over gRPC, beyond the same call in one program."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import grpc
import numpy as np

from benchmarks.isolation import isolate
from benchmarks.load import Done, Exchange, Load, calling
from benchmarks.peers import clients, servers
from benchmarks.plain import right_answer
from benchmarks.rest import over_grpc
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import serving
from benchmarks.workloads import SHAPES, Request, Workload, chain, chain_config
from stageline.client import Client
from stageline.pipeline import Pipeline

LOCAL, OURS, UNARY, ECHO = "in one program", "Client.infer", "the Infer call", "gRPC echo"


def _unary(channel: grpc.Channel, request: Request) -> Exchange:
    infer = over_grpc(channel, request)

    def exchange(arrivals: Iterator[float], _: int, done: Done) -> None:
        for due in arrivals:
            done(due, infer())

    return exchange


def compare(workload: Workload, rounds: int, seconds: float) -> None:
    config, request, right = chain_config(workload), workload.request, right_answer(workload)
    (x,) = request.values()
    with ExitStack() as stack:
        enter = stack.enter_context
        address = enter(serving(config))
        loads = {
            LOCAL: Load(calling(enter(Pipeline.from_config(config)), request), right),
            OURS: Load(calling(enter(Client(address)), request), right),
            UNARY: Load(_unary(enter(grpc.insecure_channel(address)), request), right),
            ECHO: Load(clients.echo(enter(servers.echo()), x), x),
        }
        times = interleave({n: partial(each.latency, seconds) for n, each in loads.items()}, rounds)
    medians = (f"{name} {statistics.median(each) * 1000:.2f} ms" for name, each in times.items())
    print(f"{workload.name}: {', '.join(medians)}")
    for name in OURS, UNARY:
        extra = np.subtract(times[name], times[LOCAL]).tolist()
        added = f"{statistics.median(extra) * 1000:.2f} ms"
        print(f"  {name} adds {added}, which is {ratio(extra, times[ECHO])} the echo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender in a round")
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: None)
    with tempfile.TemporaryDirectory() as folder:
        for shape in SHAPES.values():
            compare(chain(shape, Path(folder)), options.rounds, options.seconds)


if __name__ == "__main__":
    main()
