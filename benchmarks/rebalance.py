"""ResNet-18 in two pinned stages with `rebalance`: under steady load, and with a busy neighbour.

The neighbour spins on the first stage's core, and so halves its speed. The cuts that the pipeline
has after three periods are then run in turns with the best fixed cut for that state.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import onnx

from benchmarks.load import Load, streaming
from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Workload, resnet
from stageline.pipeline import Pipeline

STEADY_PERIODS, PERIODS = 20, 3


class Moves(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        (log := logging.getLogger("stageline.pipeline.runtime.rebalancer")).setLevel(logging.INFO)
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.times.append(time.monotonic())
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def neighbour(core: int) -> Iterator[None]:
    command = ["taskset", "--cpu-list", str(core), sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def config(workload: Workload, until: object = None) -> dict:
    first, second = sorted(os.sched_getaffinity(0))
    stages = [{"cores": first, "until": until}, {"cores": second}]
    return {"model": workload.path, "sample": workload.request, "stages": stages}


def load(pipeline: Pipeline, workload: Workload) -> Load:
    return Load(streaming(pipeline, workload.request), right_answer(workload))


def best_cut(workload: Workload) -> str:
    """Of all in the first half of the model that follow an activation or its pooling."""
    nodes = onnx.load(workload.path).graph.node
    cuts = [n.output[0] for n in nodes[: len(nodes) // 2] if n.op_type in ("Relu", "MaxPool")]

    def speed(until: str) -> float:
        with Pipeline.from_config(config(workload, until)) as pipeline:
            return load(pipeline, workload).rate(2)

    return max(cuts, key=speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--every", type=float, default=3, help="seconds")
    options = parser.parse_args()
    use_two_cores()
    moves, core = Moves(), min(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        workload = resnet(18, Path(folder))
        moving = config(workload) | {"rebalance": {"every": options.every}}
        with Pipeline.from_config(moving) as pipeline:
            load(pipeline, workload).rate(STEADY_PERIODS * options.every)
            print(f"{len(moves.times)} moves in {STEADY_PERIODS} steady periods (target: none)")
            at_first = [*pipeline.describe()["stages"][1]["inputs"]]
            with neighbour(core):
                began, moves.times = time.monotonic(), []
                load(pipeline, workload).rate(PERIODS * options.every)
                reached = [*pipeline.describe()["stages"][1]["inputs"]]
        print("Moves after periods:", *(f"{(t - began) / options.every:.1f}" for t in moves.times))
        with neighbour(core), ExitStack() as stack:
            cuts = {"reached": reached, "best": best_cut(workload), "at first": at_first}
            pipelines = {
                n: stack.enter_context(Pipeline.from_config(config(workload, c)))
                for n, c in cuts.items()
            }
            contenders = {n: partial(load(p, workload).rate, 2) for n, p in pipelines.items()}
            rates = interleave(contenders, options.rounds)
    for name in "at first", "reached":
        print(f"The cut {name}, {cuts[name]}, has {ratio(rates[name], rates['best'])}", end=" ")
        print(f"of the rate of {cuts['best']}" + " (target: 0.9x)" * (name == "reached"))


if __name__ == "__main__":
    main()
