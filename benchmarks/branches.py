"""A lone request through two equal CPU stages that both read the input, against the two in a line.

A third stage adds their results. Both models have the same nodes and weights. With --plan, it is
what `stageline plan --goal latency` finds for the branches, against one stage with all threads.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.load import Load, calling
from benchmarks.plain import right_answer
from benchmarks.planner import plan
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Workload, parse
from stageline.pipeline import Pipeline

LAYERS, WIDTH = 16, 512
SECOND_READS = {"branches": "x", "line": f"a{LAYERS}"}


def two_parts(layout: str, rows: int, folder: Path) -> Workload:
    random, body = np.random.default_rng(0), []
    layers = [(part, i) for part in "ab" for i in range(LAYERS)]
    for part, i in layers:
        source = f"{part}{i}" if i else "x" if part == "a" else SECOND_READS[layout]
        body.append(f"h{part}{i} = MatMul({source}, w{part}{i}) {part}{i + 1} = Relu(h{part}{i})")
    head = f"(float[{rows},{WIDTH}] x) => (float[{rows},{WIDTH}] y)"
    model = parse(f"{head} {{ {' '.join(body)} y = Add(a{LAYERS}, b{LAYERS}) }}")
    for part, i in layers:
        weight = random.standard_normal((WIDTH, WIDTH), np.float32) * np.float32(2 / WIDTH) ** 0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{part}{i}"))
    onnx.save(model, path := folder / f"{layout}.onnx")
    return Workload(layout, path, {"x": random.standard_normal((rows, WIDTH), np.float32)})


def compare(rows: int, rounds: int, seconds: float) -> None:
    stages, contenders = [{"until": f"a{LAYERS}"}, {"until": f"b{LAYERS}"}, {}], {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for layout in SECOND_READS:
            workload = two_parts(layout, rows, Path(folder))
            config = {"model": workload.path, "stages": stages}
            pipeline = stack.enter_context(Pipeline.from_config(config))
            load = Load(calling(pipeline, workload.request), right_answer(workload))
            contenders[layout] = partial(load.latency, seconds)
        times = interleave(contenders, rounds)
    branches, line = (1e3 * statistics.median(each) for each in times.values())
    print(f"{rows} rows: {branches:.1f} ms as branches and {line:.1f} ms in a line,", end=" ")
    print(f"so {ratio(*times.values())} the time (target: 0.6x or less)")


def compare_plan(rows: int, rounds: int, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workload, contenders = two_parts("branches", rows, Path(folder)), {}
        winner, _ = plan(workload, Path(folder), "--goal", "latency")
        for name, config in ("plan", winner["config"]), ("threads", {"model": workload.path}):
            pipeline = stack.enter_context(Pipeline.from_config(config))
            load = Load(calling(pipeline, workload.request), right_answer(workload))
            contenders[name] = partial(load.latency, seconds)
        times = interleave(contenders, rounds)
    print(f"{rows} rows: {winner['layout']} takes {ratio(*times.values())} the time of one stage")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="for each contender in a round")
    parser.add_argument("--rows", type=int, nargs="+", default=[1024, 32], help="in a request")
    parser.add_argument("--plan", action="store_true")
    options = parser.parse_args()
    use_two_cores()
    for rows in options.rows:
        (compare_plan if options.plan else compare)(rows, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
