"""`stageline plan` against every plain layout and a sweep of hand cuts, on two cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from rich.console import Console
from rich.table import Table

from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Workload, minilm, mlp, parse, resnet
from stageline.pipeline import Pipeline
from stageline.pipeline.core.plan import Device
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.layouts import DeviceGroup, Freedom, LayoutSearch
from stageline.pipeline.partition.network import Network
from stageline.pipeline.partition.prediction import Overheads, Predictor, Setting
from stageline.pipeline.tools.load import throughput

# Where a person would cut: after whole blocks or layers, around the middle.
HAND_CUTS = {
    "ResNet-18": ["layer1.1", "layer2.0", "layer2.1", "layer3.0", "layer3.1"],
    "ResNet-50": ["layer2.2", "layer2.3", "layer3.0", "layer3.1", "layer3.2"],
    "MiniLM": [f"/encoder/layer.{i}/output/LayerNorm/Add_1_output_0" for i in range(5)],
    "MLP, 32 x 1024": ["x12", "x14", "x16", "x18", "x20"],
}


def plan(workload: Workload, folder: Path, *flags: str) -> tuple[dict, float]:
    """The winner, and the seconds that the command took with nothing cached."""
    np.savez(folder / "sample.npz", **workload.request)
    command = [sys.executable, "-m", "stageline.cli", "plan", workload.path, "--devices", "cpu,cpu"]
    command += ["--sample", folder / "sample.npz", "-o", folder / "plan.yaml", "--json", *flags]
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        report = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache})
    return json.loads(report)["layouts"][0], time.monotonic() - started


def compare(workload: Workload, planned: dict, rounds: int) -> dict[str, list[float]]:
    rivals = {"threads": [{}], "replicas": [{"replicas": 2}]}
    rivals |= {f"cut {i}": [{"until": n}, {}] for i, n in enumerate(HAND_CUTS[workload.name], 1)}
    common = {"model": workload.path, "sample": workload.request}
    configs = {"plan": planned} | {name: common | {"stages": s} for name, s in rivals.items()}
    with ExitStack() as stack:
        contenders = {}
        for name, config in configs.items():
            pipeline = stack.enter_context(Pipeline.from_config(config))
            batch = config.get("batching", {}).get("max_size", 1)
            contenders[name] = partial(throughput, pipeline, workload.request, 0.6, batch)
        return interleave(contenders, rounds)


def search_seconds(nodes: int, folder: Path) -> float:
    """From the measurements to the ranked layouts, for four CPU workers and two GPUs."""
    body = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(nodes))
    onnx.save(parse(f"(float[N] x0) => (float[N] x{nodes}) {{ {body} }}"), folder / "chain.onnx")
    model = load_model(str(folder / "chain.onnx"))
    random = np.random.default_rng(0)
    settings = [Setting(threads, batch) for threads in (1, 2, 4) for batch in (1, 4, 16)]
    groups = [
        DeviceGroup(
            devices, 1 << 30, {each: Speed(random.random(nodes).tolist()) for each in settings}
        )
        for devices in [(Device("cpu"),) * 4, (Device("cuda"), Device("cuda", 1))]
    ]
    started = time.monotonic()
    speeds = [group.speeds[settings[0]] for group in groups]
    costs = Costs(
        model.graph, model.graph.nodes, model.specs, dict.fromkeys(model.specs, 4), speeds
    )
    predictor = Predictor(Overheads(4, *[1e-4] * 4), Network(), "throughput")
    assert LayoutSearch(costs, [Freedom(dict(enumerate(groups)))], predictor).best_first()
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    use_two_cores()
    headings = "Plan", "Took", "Predicted", "Measured", "Best rival", "Plan / rival"
    table = Table("Model", *headings)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload in resnet(18, folder), resnet(50, folder), minilm(128), mlp(32, 1024, folder):
            winner, took = plan(workload, folder)
            rates = compare(workload, winner["config"], options.rounds)
            ours = rates.pop("plan")
            rival = max(rates, key=lambda each: statistics.median(rates[each]))
            speeds = (f"{1 / winner[key]:.1f}/s" for key in ("predicted", "measured"))
            versus = ratio(ours, rates[rival])
            table.add_row(workload.name, winner["layout"], f"{took:.0f} s", *speeds, rival, versus)
        table.caption = f"The search on 20,000 nodes took {search_seconds(20_000, folder):.1f} s"
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
