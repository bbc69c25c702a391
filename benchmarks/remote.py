"""ResNet-18 in two stages of one core each: both local, one in a worker, and both on Ray.

It runs in a network namespace of its own, and the worker in another. They share only a veth pair.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from benchmarks.isolation import isolate
from benchmarks.rounds import interleave, ratio, use_two_cores
from examples.resnet import pretrained
from stageline.pipeline import Pipeline
from stageline.pipeline.core.difference import difference
from stageline.pipeline.core.ort import open_session
from stageline.pipeline.tools.load import throughput
from tests.support.serving import COMMAND, WorkerServer

_HERE, _THERE = "10.77.0.1", "10.77.0.2"
_HOSTS = 4, 16, 64
_NETWORKS = {"1 Gbit/s": 125e6, "10 Gbit/s": 1250e6}


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def _other_host(folder: Path, core: int) -> Iterator[WorkerServer]:
    command = ["unshare", "--net", "taskset", "-c", str(core), *COMMAND]
    with closing(WorkerServer(folder, "--listen", "0.0.0.0:7070", command=command)) as worker:
        there = f"nsenter --target {worker.process.pid} --net"
        _run(f"ip link add here type veth peer name there netns {worker.process.pid}")
        for prefix, name, address in ("", "here", _HERE), (there, "there", _THERE):
            _run(f"{prefix} ip address add {address}/30 dev {name}")
            _run(f"{prefix} ip link set {name} up")
        yield worker


def _front_seconds(config: dict, request: workloads.Request) -> float:
    """The front process's CPU time for each request."""
    with Pipeline.from_config(config) as pipeline:
        began = time.process_time()
        count = sum(1 for _ in pipeline.stream([request] * 150))
        return (time.process_time() - began) / count


def _predict(rate: float, front: dict[str, float], moved: dict[str, int]) -> Table:
    """Each pair of hosts gives `rate`, until the front process or its network is the limit."""
    table = Table("Way", "Front", "Network", *(f"{count} hosts" for count in _HOSTS))
    for way, seconds in front.items():
        for network, speed in _NETWORKS.items():
            limits = {"front": 1 / seconds, "network": speed / moved[way]}
            cells = [
                min((limits | {"hosts": rate * count / 2}).items(), key=lambda each: each[1])
                for count in _HOSTS
            ]
            figures = (f"{limit:,.0f} ({cause})" for cause, limit in cells)
            table.add_row(way, f"{seconds * 1e3:.1f} ms", network, *figures)
    return table


def measure(rounds: int, folder: Path) -> None:
    from tests.support.cluster import local_cluster

    _, path, request = workloads.resnet(18, folder)
    (expected,), (first, second) = (
        open_session(str(path)).run(None, request),
        os.sched_getaffinity(0),
    )
    cut = "layer2.1"
    base = {"model": path, "sample": request}
    local = base | {"stages": [{"until": cut, "cores": first}, {"cores": second}]}
    with ExitStack() as stack:
        cluster = stack.enter_context(local_cluster(cpus=4))
        worker = stack.enter_context(_other_host(folder, second))
        hosted = worker.hosting(local, 1, f"{_THERE}:7070")
        on_ray = base | {"stages": [{"until": cut}, {}], "cluster": {"ray": cluster.address}}
        configs = {"Both local": local, "One in a worker": hosted, "Both on Ray": on_ray}
        pipelines = {
            name: stack.enter_context(Pipeline.from_config(c)) for name, c in configs.items()
        }
        assert all(difference(p.infer(request)[0], expected) < 1e-5 for p in pipelines.values())

        def rate(name: str) -> float:
            """The front process belongs to the first host, and has only that one's core."""
            cores = {first} if name == "One in a worker" else {first, second}
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setaffinity(int(thread.name), cores)
            return throughput(pipelines[name], request, 3)

        rates = interleave({name: partial(rate, name) for name in configs}, rounds)
        os.sched_setaffinity(0, {first, second})
        between = pipelines["Both local"].inspect(request, cut)[cut].nbytes
        both = worker.hosting(base | {"stages": [{"until": cut}, {}]}, 0, f"{_THERE}:7070")
        both["stages"][1]["host"] = both["stages"][0]["host"]
        front = {"Workers": _front_seconds(both, request), "Ray": _front_seconds(on_ray, request)}

    table = Table("Stages", "Per second", "Of both local")
    for name, own in rates.items():
        table.add_row(name, f"{statistics.median(own):.1f}", ratio(own, rates["Both local"]))
    sent = request["data"].nbytes  # the busier direction
    moved = {"Workers": sent + between, "Ray": sent}
    Console(width=120).print(table, _predict(statistics.median(rates["Both local"]), front, moved))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: pretrained(18))
    with tempfile.TemporaryDirectory() as folder:
        measure(options.rounds, Path(folder))


if __name__ == "__main__":
    main()
