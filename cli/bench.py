"""`stageline bench`."""

from pathlib import Path

import numpy as np

from stageline.cli.target import Endpoint, opened, sample_for
from stageline.cli.terminal import duration, out, print_json, table, working
from stageline.pipeline.stages.stage import PHASES
from stageline.pipeline.tools.load import Stages, bottleneck, latencies, measure_stages

_SERVER_BATCH = 4  # a server may batch, so it is sent more at once than it needs if it does not


def main(target: Endpoint, seconds: float, sample_file: Path | None, as_json: bool) -> None:
    with opened(target) as (pipeline, config):
        name = pipeline.describe()["name"]
        request = sample_for(pipeline, config, sample_file)
        batch = (config.batching.max_size if config.batching else 1) if config else _SERVER_BATCH
        with working("measuring throughput"):
            rate, stages = measure_stages(pipeline, request, seconds, batch)
        with working("measuring latency"):
            times = latencies(pipeline, request, seconds)
    latency = {f"p{rank}": np.percentile(times, rank) for rank in (50, 90, 99)}
    shapes = {name: list(array.shape) for name, array in request.items()}

    if as_json:
        print_json(
            {
                "name": name,
                "shapes": shapes,
                "throughput": rate,
                "latency": latency,
                "stages": stages,
            }
        )
        return
    sizes = (f"{each} {'x'.join(map(str, shape))}" for each, shape in shapes.items())
    ranks = (f"{rank} {duration(float(time))}" for rank, time in latency.items())
    out.print(f"{name}: {', '.join(sizes)}", style="bold")
    out.print(f"Throughput  {rate:,.1f} requests/s, with the pipeline full")
    out.print(f"Latency     {', '.join(ranks)}, one request at a time")
    show_stages(stages)


def show_stages(stages: Stages) -> None:
    rows = table("Stage", "Device", "Replay", numbers=("Wait", "Compute", "Copy", "Share"))
    for stage in stages:
        device = stage["device"] + f" x {stage['replicas']}" * (stage["replicas"] > 1)
        times = (duration(stage[phase]) for phase in PHASES)
        row = stage["name"], device, stage["replay"], *times, f"{stage['share']:.0%}"
        rows.add_row(*row, style="bold" if stage["name"] == bottleneck(stages) else None)
    out.print(rows)
    if len(stages) > 1:
        out.print(f"The bottleneck is the slowest stage, {bottleneck(stages)}.")
