"""`stageline bench`."""

import numpy as np

from stageline.cli.load import LoadFlags
from stageline.cli.target import Endpoint, opened
from stageline.cli.terminal import duration, out, print_json, table, working
from stageline.pipeline.stages.stage import PHASES
from stageline.pipeline.tools.load import Stages, bottleneck, stage_report, stage_totals
from stageline.pipeline.tools.workload import Times, Workload

_RANKS = 50, 90, 99


def main(target: Endpoint, seconds: float, flags: LoadFlags, as_json: bool) -> None:
    with opened(target, flags.check) as (pipeline, config):
        name, workload = pipeline.describe()["name"], flags.workload(pipeline, config)
        with working("measuring throughput"):
            workload.warm_up(pipeline)
            before = stage_totals(pipeline)
            rate, times = workload.run_full(pipeline, seconds)
            stages = stage_report(pipeline, before)
        if not times:
            with working("measuring latency"):
                times = {"latency": workload.latencies(pipeline, seconds)}

    if as_json:
        speeds = {"throughput": rate, **percentiles(times)}
        print_json({"name": name, **workload.describe(), **speeds, "stages": stages})
        return
    out.print(f"{name}: {workload}", style="bold")
    show_speeds(workload, rate, times)
    show_stages(stages)


def percentiles(times: Times) -> dict[str, dict[str, float]]:
    return {
        key: {f"p{rank}": float(np.percentile(own, rank)) for rank in _RANKS}
        for key, own in times.items()
        if own
    }


def title(key: str) -> str:
    return key.replace("_", " ").capitalize()


def show_speeds(workload: Workload, rate: float, times: Times) -> None:
    lines = {"Throughput": f"{rate:,.1f} {workload.unit}/s, {workload.fullness}"}
    for key, ranks in percentiles(times).items():
        shown = ", ".join(f"{rank} {duration(time)}" for rank, time in ranks.items())
        lines[title(key)] = shown + ", one request at a time" * (key == "latency")
    for label, line in lines.items():
        out.print(f"{label:{max(map(len, lines))}}  {line}")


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
