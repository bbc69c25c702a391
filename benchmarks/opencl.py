"""One OpenCL stage in a pipeline, against plain ONNX Runtime with two threads on the same cores."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from benchmarks.direct import rate
from benchmarks.rounds import interleave, ratio, use_two_cores
from stageline.pipeline import Pipeline
from stageline.pipeline.core.difference import difference
from stageline.pipeline.core.ort import open_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    use_two_cores()

    table = Table("Model", "OpenCL", "ONNX Runtime", "Ratio", "Difference")
    with tempfile.TemporaryDirectory() as folder:
        for name, path, request in workloads.minilm(128), workloads.resnet(50, Path(folder)):
            config = {"model": path, "stages": [{"device": "opencl", "strict": True}]}
            with Pipeline.from_config(config | {"sample": request}) as pipeline:
                table.title = pipeline.describe()["stages"][0]["device_name"]
                ours = partial(pipeline.infer, request)
                theirs = partial(open_session(str(path), threads=2).run, None, request)
                error = difference(ours()[0], theirs()[0])
                rates = interleave({"ours": rate(ours, 1), "ort": rate(theirs, 1)}, options.rounds)
            medians = (f"{statistics.median(each):.1f}/s" for each in rates.values())
            table.add_row(name, *medians, ratio(*rates.values()), f"{error:.0e}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
