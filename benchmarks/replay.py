"""Replay against launching the same kernels singly, on one device, with models built in code."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from rich.console import Console
from rich.table import Table

from benchmarks.rounds import interleave, ratio
from benchmarks.workloads import parse
from stageline.pipeline import Pipeline


def chain(link: str, length: int, shape: tuple[int, ...], weight: np.ndarray) -> onnx.ModelProto:
    """`length` times the operator `link`, each reading the one before and the weight."""
    sizes = ",".join(map(str, shape))
    body = " ".join(f"x{i + 1} = {link}(x{i}, w)" for i in range(length))
    model = parse(f"(float[{sizes}] x0) => (float[{sizes}] x{length}) {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "w"))
    return model


def runs_per_second(pipeline: Pipeline, request: dict[str, np.ndarray]) -> Callable[[], float]:
    def rate() -> float:
        count, started = 0, time.monotonic()
        while time.monotonic() < started + 1:
            pipeline.infer(request)
            count += 1
        return count / (time.monotonic() - started)

    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cuda, opencl or adreno")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    matrix, filters = random.normal(size=(384, 384)) / 20, random.normal(size=(64, 64, 3, 3)) / 24
    workloads = {
        "200 additions of 3x3": ("Add", 200, (3, 3), np.ones(3)),
        "8 products of 128x384x384": ("MatMul", 8, (128, 384), matrix),
        "4 convolutions of 64x56x56": ("Conv<pads=[1,1,1,1]>", 4, (1, 64, 56, 56), filters),
    }
    table = Table("Stage", "Replayed", "Launched singly", "Speed-up")
    for name, (link, length, shape, weight) in workloads.items():
        request = {"x0": random.standard_normal(shape, np.float32)}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chain.onnx")
            onnx.save(chain(link, length, shape, weight), path)
            stages = ({"device": options.device, "capture": capture} for capture in (True, False))
            configs = [{"model": path, "stages": [stage]} for stage in stages]
            with Pipeline.from_config(configs[0]) as on, Pipeline.from_config(configs[1]) as off:
                np.testing.assert_array_equal(on.infer(request)[0], off.infer(request)[0])
                table.title = "{device_name}, {replay}".format_map(on.describe()["stages"][0])
                contenders = {
                    "on": runs_per_second(on, request),
                    "off": runs_per_second(off, request),
                }
                rates = interleave(contenders, options.rounds)
        times = (f"{1e3 / statistics.median(each):.2f} ms" for each in rates.values())
        table.add_row(name, *times, ratio(rates["on"], rates["off"]))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
