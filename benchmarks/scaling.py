"""What ten times the stages, the clients or the bytes cost for each stage, request or byte."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import Load, streaming
from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import rate, serving
from benchmarks.workloads import chain, chain_config
from stageline.client import Client
from stageline.pipeline.tools.trial import resident_bytes

SECONDS = 2
# A title, two cases as `_served` takes them, and how many times the work the second's request has.
PARTS = {
    "stages": ("4 and 40 stages", ((3, 3), 4, 1, 16), ((3, 3), 40, 1, 16), 10),
    "clients": ("10 and 100 clients", ((3, 3), 4, 10, 1), ((3, 3), 4, 100, 1), 1),
    "bytes": ("6 and 60 MB", ((1_500_000,), 4, 1, 16), ((15_000_000,), 4, 1, 16), 10),
}


class Case(NamedTuple):
    rate: Callable[[], float]
    client: Client


@contextmanager
def _served(
    folder: Path, shape: tuple, stages: int, clients: int, in_flight: int
) -> Iterator[Case]:
    workload = chain(shape, folder, stages)
    right = right_answer(workload)
    with serving(chain_config(workload, stages)) as address, ExitStack() as stack:
        first, *more = own = [stack.enter_context(Client(address)) for _ in range(clients)]
        if more:
            calls = [lambda each=each: each.infer(workload.request)[0] for each in own]
            yield Case(partial(rate, calls, right, SECONDS), first)
        else:
            load = Load(streaming(first, workload.request), right)
            yield Case(partial(load.rate, SECONDS, in_flight), first)


def _memory(client: Client) -> int:
    """Of the server and its workers."""
    workers = [pid for stage in client.describe()["stages"] for pid in stage["pids"]]
    server = int(Path(f"/proc/{workers[0]}/stat").read_text().rpartition(")")[2].split()[1])
    return resident_bytes([server, *workers])


def compare(name: str, small: tuple, large: tuple, units: int, rounds: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        _served(Path(folder), *small) as few,
        _served(Path(folder), *large) as many,
    ):
        rates = interleave({"few": few.rate, "many": many.rate}, rounds)
        less, more = (_memory(each.client) / 2**20 for each in (few, many))
    before, after = map(statistics.median, rates.values())
    cost = ratio(rates["few"], [units * each for each in rates["many"]])
    print(f"{name}: {before:,.1f}/s and {after:,.1f}/s, so {cost} the time;", end=" ")
    print(f"{less:,.0f} and {more:,.0f} MiB, so {more / less / 10:.2f}x the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    options = parser.parse_args()
    use_two_cores()
    for name in options.only:
        compare(*PARTS[name], options.rounds)


if __name__ == "__main__":
    main()
