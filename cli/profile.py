"""`stageline profile`."""

from dataclasses import asdict
from pathlib import Path

from stageline.cli.bench import bottleneck, measure_stages, show_stages
from stageline.cli.target import sample_for, started
from stageline.cli.terminal import duration, out, print_json, table, working
from stageline.pipeline.analysis.profile import time_nodes
from stageline.pipeline.configure import configure

_SHOWN = 8  # nodes of each stage


def main(
    path: Path,
    seconds: float,
    sample_file: Path | None,
    trace: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    config = configure(path)
    with started(config) as pipeline:
        sample = sample_for(pipeline, config, sample_file)
        rate, stages = measure_stages(pipeline, sample, seconds, config)
        with working("timing the nodes"):
            nodes = list(time_nodes(pipeline._engine.plan, list(sample.values())))
    nodes.sort(key=lambda node: -node.seconds)

    if as_json:
        report = {"throughput": rate, "bottleneck": bottleneck(stages), "stages": stages}
        print_json(report | {"nodes": list(map(asdict, nodes))})
        return
    rows = table("Stage", "Node", "Operator", numbers=("Time", "Of its stage"))
    for stage in stages:
        own = [node for node in nodes if node.stage == stage["name"]]
        total = sum(node.seconds for node in own)
        shown = [(node.node, node.operator, node.seconds) for node in own[:_SHOWN]]
        if rest := own[_SHOWN:]:
            shown.append((f"{len(rest)} more", "", sum(node.seconds for node in rest)))
        for name, operator, time in shown:
            rows.add_row(stage["name"], name, operator, duration(time), f"{time / total:.0%}")
        rows.add_section()
    out.print(rows)
    out.print(f"Throughput  {rate:,.1f} requests/s, with the pipeline full")
    show_stages(stages)
