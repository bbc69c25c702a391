"""`stageline bench`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from stageline.cli.target import opened
from stageline.cli.terminal import duration, out, print_json, table, working
from stageline.pipeline.plan import TensorSpec
from stageline.pipeline.planning.sample import make_sample
from stageline.proto.arrays import Array
from stageline.proto.calls import Calls

Request = dict[str, Array]
Totals = dict[tuple[str, str], float]

_PHASES = ("wait", "compute", "copy")


def main(target: str, seconds: float, sample: Path | None, as_json: bool) -> None:
    with opened(target) as (pipeline, config):
        description = pipeline.describe()
        specs = [TensorSpec.from_description(spec) for spec in description["inputs"]]
        if config and not sample:
            request = make_sample(specs, config.shapes, config.sample)
        else:
            request = make_sample(specs, {}, sample)
        with working("measuring throughput"):
            pipeline.infer(request)
            before = _stage_totals(pipeline)
            throughput = _throughput(pipeline, request, seconds)
            totals = {key: after - before[key] for key, after in _stage_totals(pipeline).items()}
        with working("measuring latency"):
            latencies = _latencies(pipeline, request, seconds)

    p50, p90, p99 = np.percentile(latencies, [50, 90, 99])
    report = {
        "name": description["name"],
        "shapes": {name: list(array.shape) for name, array in request.items()},
        "throughput": throughput,
        "latency": {"p50": p50, "p90": p90, "p99": p99},
        "stages": _stages(description["stages"], totals),
    }
    if as_json:
        print_json(report)
    else:
        _show(report)


def _throughput(pipeline: Calls, request: Request, seconds: float) -> float:
    """Requests per second, with the pipeline kept full."""
    started = time.monotonic()

    def requests() -> Iterator[Request]:
        yield request
        while time.monotonic() < started + seconds:
            yield request

    # Enough to keep every stage busy. More would only queue on the wire, and prolong the run.
    window = 4 * len(pipeline.describe()["stages"]) + 4
    count = sum(1 for _ in pipeline.stream(requests(), max_in_flight=window))
    return count / (time.monotonic() - started)


def _latencies(pipeline: Calls, request: Request, seconds: float) -> list[float]:
    """With one request at a time."""
    ends = [time.monotonic()]
    while ends[-1] < ends[0] + seconds:
        pipeline.infer(request)
        ends.append(time.monotonic())
    return list(np.diff(ends))


def _stage_totals(pipeline: Calls) -> Totals:
    """Seconds by stage and phase, and requests by stage and "count"."""
    totals: Totals = {}
    for family in text_string_to_metric_families(pipeline.metrics()):
        for name, labels, value, *_ in family.samples:
            if name == "stageline_stage_seconds_sum":
                totals[labels["stage"], labels["phase"]] = value
            elif name == "stageline_stage_seconds_count":
                totals[labels["stage"], "count"] = value
    return totals


def _stages(stages: list[dict[str, Any]], totals: Totals) -> list[dict[str, Any]]:
    rows = [
        {key: stage[key] for key in ("name", "device", "replay")}
        | {
            phase: totals[stage["name"], phase] / totals[stage["name"], "count"]
            for phase in _PHASES
        }
        for stage in stages
    ]
    busy = sum(row["compute"] + row["copy"] for row in rows)
    return [row | {"share": (row["compute"] + row["copy"]) / busy} for row in rows]


def _show(report: dict[str, Any]) -> None:
    shapes = (f"{name} {'x'.join(map(str, shape))}" for name, shape in report["shapes"].items())
    latency = (f"{name} {duration(seconds)}" for name, seconds in report["latency"].items())
    out.print(f"{report['name']}: {', '.join(shapes)}", style="bold")
    out.print(f"Throughput  {report['throughput']:,.1f} requests/s, with the pipeline full")
    out.print(f"Latency     {', '.join(latency)}, one request at a time")
    stages = table("Stage", "Device", "Replay", numbers=("Wait", "Compute", "Copy", "Share"))
    slowest = max(report["stages"], key=lambda stage: stage["share"])
    for stage in report["stages"]:
        times = (duration(stage[phase]) for phase in _PHASES)
        row = stage["name"], stage["device"], stage["replay"], *times, f"{stage['share']:.0%}"
        stages.add_row(*row, style="bold" if stage is slowest else None)
    out.print(stages)
    if len(report["stages"]) > 1:
        out.print(f"The slowest stage, {slowest['name']}, limits the throughput.")
