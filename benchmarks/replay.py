"""Each way to replay a stage against a loop over its pre-bound kernels, copies included."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from rich.console import Console
from rich.table import Table

from benchmarks.direct import Direct, rate
from benchmarks.rounds import interleave, ratio
from benchmarks.workloads import parse


def chain(link: str, length: int, shape: tuple[int, ...], weight: np.ndarray) -> onnx.ModelProto:
    """`length` times the operator `link`, each reading the one before and the weight."""
    sizes = ",".join(map(str, shape))
    body = " ".join(f"x{i + 1} = {link}(x{i}, w)" for i in range(length))
    model = parse(f"(float[{sizes}] x0) => (float[{sizes}] x{length}) {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "w"))
    return model


def compare(
    name: str, path: Path, x: np.ndarray, options: argparse.Namespace, table: Table
) -> None:
    with ExitStack() as stack:
        direct = stack.enter_context(closing(Direct(path, options.device, capture=False)))
        (expected,) = direct({"x0": x})
        table.title, driver = direct.stage.device_name, direct.stage.gpu.driver
        (segment,) = direct.stage.segments
        loaded, loop = segment.prepare([x])
        runners = {"loop": loop}
        for way, record in driver.recorders(loaded.job).items():
            runners[way] = stack.enter_context(closing(record()))
        contenders = {}
        for way, runner in runners.items():
            runner.run([x], outputs := loaded.new_outputs())
            np.testing.assert_array_equal(outputs[0], expected)
            contenders[way] = rate(partial(runner.run, [x], outputs), 0.3)
        rates = interleave(contenders, options.rounds)
    for way, each in rates.items():
        time, kernels = f"{1e3 / statistics.median(each):.3f} ms", str(len(loaded.job.commands))
        table.add_row(name, kernels, way, time, ratio(each, rates["loop"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cuda, opencl or adreno")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    turn, _ = np.linalg.qr(random.normal(size=(3, 3)))
    matrix, filters = random.normal(size=(384, 384)) / 20, random.normal(size=(64, 64, 3, 3)) / 24
    workloads = {  # products, since a chain of elementwise nodes would be fused
        "Products of 3x3": ("MatMul", 200, (3, 3), turn),
        "Products of 128x384x384": ("MatMul", 8, (128, 384), matrix),
        "Convolutions of 64x56x56": ("Conv<pads=[1,1,1,1]>", 4, (1, 64, 56, 56), filters),
    }
    table = Table("Stage", "Launches", "Way", "Time", "Speed-up")
    for name, (link, length, shape, weight) in workloads.items():
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(chain(link, length, shape, weight), path := Path(folder, "chain.onnx"))
            compare(name, path, random.standard_normal(shape, np.float32), options, table)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
