"""`stageline profile`."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path

from stageline.cli.bench import percentiles, show_speeds, show_stages
from stageline.cli.load import LoadFlags
from stageline.cli.outfile import check_outputs, write_output
from stageline.cli.page import render_page
from stageline.cli.perfetto import render_trace
from stageline.cli.target import kind_of, started
from stageline.cli.terminal import duration, out, print_json, table, working
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.sources import config_files
from stageline.pipeline.partition.schedule import starts
from stageline.pipeline.tools.load import bottleneck
from stageline.pipeline.tools.profile import Profile, take_profile

_SHOWN = 8  # nodes of each stage
_CELLS = 32  # across a request's way


def main(
    path: Path,
    seconds: float,
    flags: LoadFlags,
    trace: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    config = configure(path)
    flags.check(kind_of(config))
    read = chain([flags.sample_file], config_files(config))
    check_outputs([("--trace", trace), ("--html", html)], read)
    with started(config) as pipeline:
        workload = flags.workload(pipeline, config)
        with working("measuring throughput"):
            profile = take_profile(pipeline, config, workload, seconds)
    if trace:
        write_output(trace, render_trace(profile))
    if html:
        write_output(html, render_page(profile))

    if as_json:
        stages = [own | {"after": _after(profile, i)} for i, own in enumerate(profile.stages)]
        report = workload.describe() | {"throughput": profile.rate} | percentiles(profile.times)
        report |= {"bottleneck": bottleneck(stages), "stages": stages}
        print_json(report | {"nodes": list(map(asdict, profile.nodes))})
        return
    if profile.nodes:
        _show_nodes(profile)
    show_speeds(workload, profile.rate, profile.times)
    show_stages(profile.stages)
    if profile.has_branches:
        _show_branches(profile)
    if trace:
        out.print(f"Wrote {trace}. Open it at https://ui.perfetto.dev", soft_wrap=True)
    if html:
        out.print(f"Wrote {html}. Open it in a browser.", soft_wrap=True)


def _after(profile: Profile, stage: int) -> list[str]:
    return [profile.plan.stages[each].name for each in profile.follows(stage)]


def _show_branches(profile: Profile) -> None:
    """Each stage's mean run as a bar, which begins where those that it needs have ended."""
    seconds = [stage["compute"] + stage["copy"] for stage in profile.stages]
    total = max(map(sum, zip(starts(profile.topology.sources, seconds), seconds, strict=True)))
    cells = [max(1, round(_CELLS * each / total)) for each in seconds]
    mark, rows = "#" if out.options.ascii_only else "▇", table("Stage", "After", "Side by side")
    rows.columns[-1].no_wrap = True
    for i, start in enumerate(starts(profile.topology.sources, cells)):
        after = ", ".join(_after(profile, i)) or "inputs"
        rows.add_row(profile.stages[i]["name"], after, " " * int(start) + mark * cells[i])
    out.print(rows)
    out.print(f"The longest way takes {duration(total)} of the stages' {duration(sum(seconds))}.")


def _show_nodes(profile: Profile) -> None:
    rows = table("Stage", "Node", "Operator", numbers=("Time", "Of its stage"))
    for stage in profile.stages:
        own = [node for node in profile.nodes if node.stage == stage["name"]]
        total = sum(node.seconds for node in own)
        shown = [(node.node, node.operator, node.seconds) for node in own[:_SHOWN]]
        if rest := own[_SHOWN:]:
            shown.append((f"{len(rest)} more", "", sum(node.seconds for node in rest)))
        for name, operator, time in shown:
            rows.add_row(stage["name"], name, operator, duration(time), f"{time / total:.0%}")
        rows.add_section()
    out.print(rows)
