"""One CUDA stage against PyTorch under a CUDA graph, at equal precision.

A request starts and ends in ordinary host memory for each contender, and there is one at a time.
Then comes the decoder of `cuda_decoder`, in 4 bits and in fp16.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import torch
from rich.console import Console
from rich.table import Table

from benchmarks import cuda_decoder, twins
from benchmarks.direct import Direct, rate
from benchmarks.rounds import interleave, ratio
from stageline.pipeline.core.difference import difference

Run = Callable[[], np.ndarray]


def graphed(forward: twins.Forward, request: np.ndarray) -> Run:
    """With its copies through pinned memory."""
    given = torch.from_numpy(request)
    pinned, x = given.pin_memory(), given.cuda()
    graph, y = twins.capture(partial(forward, x))
    result = torch.empty(y.shape, dtype=y.dtype, pin_memory=True)

    def run() -> np.ndarray:
        x.copy_(pinned.copy_(given), non_blocking=True)
        graph.replay()
        result.copy_(y, non_blocking=True)
        torch.cuda.synchronize()
        return result.clone().numpy()

    return run


def compare(pair: twins.Twins, path: Path, precision: str, batch: int, compiled: bool) -> list[str]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    forward = pair.forward("cuda", torch.float16 if precision == "fp16" else torch.float32)
    request = pair.request(batch)
    feeds = {pair.model.graph.input[0].name: request}
    with closing(Direct(path, "cuda", precision=precision, strict=True)) as stage:
        runs = {"ours": lambda: stage(feeds)[0], "graph": graphed(forward, request)}
        if compiled:
            torch.compiler.reset()
            runs["compiled"] = graphed(torch.compile(forward), request)
        error = difference(runs["ours"](), runs["graph"]())
        rates = interleave({name: rate(run, 0.2) for name, run in runs.items()}, rounds=5)
    ratios = map(partial(ratio, ours := rates.pop("ours")), rates.values())
    return [f"{error:.0e}", f"{1e3 / statistics.median(ours):.2f} ms", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "tf32", "fp16"])
    parser.add_argument("--compile", action="store_true", help="it takes a minute for each row")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)

    columns = (
        "Model",
        "Precision",
        "Batch",
        "Difference",
        "Time",
        "Of the graph",
        "Of torch.compile",
    )
    table = Table(*columns, title=torch.cuda.get_device_name())
    try:
        for pair in twins.resnet50(), twins.encoder():
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(pair.model, path := Path(folder, "model.onnx"))
                for precision, batch in product(options.precisions, (1, 32)):
                    figures = compare(pair, path, precision, batch, options.compile)
                    table.add_row(pair.name, precision, str(batch), *figures)
    finally:
        Console(width=120).print(table)
    cuda_decoder.compare(cuda_decoder.LLAMA, ["int4", "fp16"])


if __name__ == "__main__":
    main()
