"""Two automatically cut CPU stages against plain ONNX Runtime on the same two cores.

They also run pinned to a core each, and in bf16.

The limit in fp32 is two whole copies of the model, each with one thread on a core of its own.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.load import Load, streaming
from benchmarks.plain import Copies, each_core, right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Workload, minilm, resnet
from stageline.pipeline import ConfigError, Pipeline
from stageline.pipeline.core.difference import difference


def compare(workload: Workload, rounds: int, seconds: float) -> None:
    right, contenders = right_answer(workload), {}
    with ExitStack() as stack:
        for name, stages, tolerance in (
            ("fp32", [{}, {}], 1e-4),
            ("pinned", [{"cores": own} for own in each_core()], 1e-4),
            ("bf16", [{"precision": "bf16"}] * 2, 5e-2),
        ):
            config = {"model": workload.path, "stages": stages, "sample": workload.request}
            try:
                pipeline = stack.enter_context(Pipeline.from_config(config))
            except ConfigError as error:
                print(error)
                continue
            error = difference(pipeline.infer(workload.request)[0], right)
            print(f"{workload.name}, {name}, differs by {error:.1e} of the largest output")
            contenders[name] = Load(streaming(pipeline, workload.request), right, tolerance)
        for name, cores in ("copies", each_core()), ("threads", [sorted(os.sched_getaffinity(0))]):
            contenders[name] = stack.enter_context(closing(Copies(workload, cores)))
        rates = interleave({n: partial(c.rate, seconds) for n, c in contenders.items()}, rounds)
    print(", ".join(f"{name} {statistics.median(each):.1f}/s" for name, each in rates.items()))
    for ours, theirs in (
        ("fp32", "copies"),
        ("fp32", "threads"),
        ("pinned", "fp32"),
        ("bf16", "fp32"),
    ):
        if ours in rates:
            print(f"{ours} over {theirs}: {ratio(rates[ours], rates[theirs])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=3, help="for each contender in a round")
    options = parser.parse_args()
    use_two_cores()
    with tempfile.TemporaryDirectory() as folder:
        for workload in resnet(18, Path(folder)), minilm(tokens=128):
            compare(workload, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
