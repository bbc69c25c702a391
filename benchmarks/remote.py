"""What stages on other machines cost, and from that a prediction for 4, 16 and 64 hosts.

ResNet-18 and SmolLM2 are each cut over two hosts and over six, which share the two cores. The
front process's CPU time and every machine's bytes are counted for each request or token. Where they
grow with the hosts, the prediction continues that line.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from benchmarks.answers import draw, from_stageline
from benchmarks.isolation import isolate
from benchmarks.load import Load, streaming
from benchmarks.network import Machine, network
from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workers import workers
from examples.resnet import pretrained
from stageline.pipeline import Pipeline

FEW, MORE, PREDICTED = 2, 6, (4, 16, 64)  # hosts
NETWORKS = {"1 Gbit/s": 125e6, "10 Gbit/s": 1250e6}  # bytes a second, each way
LOCAL, RAY = "Both local", "Both on Ray"
_GROUP, _PROMPT, _ANSWER = 8, 32, 64  # sequences for each host, and their tokens


class Work(NamedTuple):
    name: str
    unit: str
    config: Callable[[int], dict]  # for so many stages
    run: Callable[[Pipeline, int], int]  # it keeps them busy for a while, and counts the units


class Costs(NamedTuple):
    """For each unit of work. Bytes are those of the busier direction."""

    seconds: float
    front_seconds: float  # of CPU time
    front_bytes: float
    host_bytes: float  # of the host that has the most


def resnet(folder: Path) -> Work:
    _, path, request = workload = workloads.resnet(18, folder)
    right = right_answer(workload)

    def config(stages: int) -> dict:
        return {"model": path, "sample": request, "stages": [{}] * stages}

    def run(pipeline: Pipeline, _: int) -> int:
        return Load(streaming(pipeline, request), right).count(3)

    return Work(workload.name, "request", config, run)


def smollm() -> Work:
    seeds = count()

    def config(stages: int) -> dict:
        generate = {"max_sequences": _GROUP * stages}
        return {"model": workloads.smollm(), "generate": generate, "stages": [{}] * stages}

    def run(pipeline: Pipeline, stages: int) -> int:
        prompts = draw(_GROUP * stages, _PROMPT, next(seeds))
        return np.size(from_stageline(pipeline, prompts, _ANSWER).tokens)

    return Work("SmolLM2", "token", config, run)


def measure(run: Callable[[], int], machines: Sequence[Machine] = ()) -> Costs:
    """The first machine is the front."""

    def meters() -> np.ndarray:
        moved = (each for machine in machines for each in machine.traffic())
        return np.array([time.monotonic(), time.process_time(), *moved])

    before, units = meters(), run()
    seconds, front_seconds, *moved = (meters() - before) / units
    return Costs(seconds, front_seconds, max(moved[:2], default=0), max(moved[2:], default=0))


@contextmanager
def _started(work: Work, config: dict, machines: Sequence = ()) -> Iterator[Callable[[], Costs]]:
    with Pipeline.from_config(config) as pipeline:
        run = partial(work.run, pipeline, len(config["stages"]))
        run()
        yield partial(measure, run, machines)


def on_hosts(work: Work, rounds: int) -> dict[str, list[Costs]]:
    with network(MORE) as net, workers(net) as hosts, ExitStack() as stack:
        contenders = {LOCAL: stack.enter_context(_started(work, work.config(FEW)))}
        for size in FEW, MORE:
            config = hosts.hosting(work.config(size), list(range(size)))
            started = _started(work, config, [net.front, *net.hosts])
            contenders[f"{size} hosts"] = stack.enter_context(started)
        return interleave(contenders, rounds)


def on_ray(work: Work, rounds: int) -> dict[str, list[Costs]]:
    """There is no network meanwhile, since Ray would listen on it."""
    from tests.support.cluster import local_cluster

    with local_cluster(cpus=4) as cluster, _started(work, work.config(FEW)) as local:
        config = work.config(FEW) | {"cluster": {"ray": cluster.address}}
        with _started(work, config) as remote:
            return interleave({LOCAL: local, RAY: remote}, rounds)


def report(work: Work, costs: dict[str, list[Costs]]) -> Table:
    columns = "Per second", "Of both local", "Front's CPU", "Front's bytes", "A host's bytes"
    table = Table("Stages", *columns, title=f"{work.name}, by the {work.unit}")
    for name, own in costs.items():
        seconds, front, *moved = _median(own)
        speed = ratio(*([each.seconds for each in side] for side in (costs[LOCAL], own)))
        sizes = (f"{each:,.0f}" if each else "" for each in moved)
        table.add_row(name, f"{1 / seconds:.1f}", speed, f"{front * 1e3:.3f} ms", *sizes)
    return table


def predict(work: Work, few: Costs, more: Costs) -> Table:
    """Replicas add the rate of each pair of hosts. A line keeps it, for a model that is larger.

    Its stages take as long as those of a pair, and each sends as much as the busiest did.
    """

    def in_replicas(hosts: int) -> Costs:
        pairs = hosts / FEW
        return few._replace(seconds=few.seconds / pairs, host_bytes=few.host_bytes / pairs)

    def in_a_line(hosts: int) -> Costs:
        for_each = np.maximum(0, np.subtract(more, few)) / (MORE - FEW)
        grown = Costs(*(few + for_each * (hosts - FEW)))
        return grown._replace(seconds=few.seconds, host_bytes=max(few.host_bytes, more.host_bytes))

    title = f"A prediction: {work.name}'s {work.unit}s a second, and what limits them"
    table = Table("Layout", "Network", *(f"{hosts} hosts" for hosts in PREDICTED), title=title)
    for layout, costs in ("Two stages, in replicas", in_replicas), ("One line", in_a_line):
        for name, speed in NETWORKS.items():
            table.add_row(layout, name, *(_limit(costs(hosts), speed) for hosts in PREDICTED))
    return table


def _limit(costs: Costs, speed: float) -> str:
    seconds, cause = max(
        (costs.seconds, "hosts"),
        (costs.front_seconds, "front's CPU"),
        (costs.front_bytes / speed, "front's link"),
        (costs.host_bytes / speed, "hosts' links"),
    )
    return f"{1 / seconds:,.0f} ({cause})"


def _median(costs: Sequence[Costs]) -> Costs:
    return Costs(*map(statistics.median, zip(*costs, strict=True)))


def main() -> None:
    parts = ["resnet", "smollm", "ray"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: (pretrained(18), workloads.smollm()))
    show = Console(width=140).print
    with tempfile.TemporaryDirectory() as folder:
        for part in sorted(options.only, key=parts.index):  # Ray's threads would count as ours
            work = smollm() if part == "smollm" else resnet(Path(folder))
            costs = (on_ray if part == "ray" else on_hosts)(work, options.rounds)
            show(report(work, costs))
            if part != "ray":
                show(predict(work, *(_median(costs[f"{size} hosts"]) for size in (FEW, MORE))))


if __name__ == "__main__":
    main()
