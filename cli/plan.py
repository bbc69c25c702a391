"""`stageline plan`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, permutations
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from stageline.cli.outfile import check_outputs, write_output
from stageline.cli.page import Ranking, render_page
from stageline.cli.stamp import HTML, YAML, check_unedited, stamped
from stageline.cli.target import started
from stageline.cli.terminal import duration, out, parsed, print_json, table, working
from stageline.common.errors import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.keys import Size
from stageline.pipeline.config.values import parse_device, parse_named_shape, parse_tcp_address
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.hub import is_url
from stageline.pipeline.core.plan import Device, Host
from stageline.pipeline.graph.datafile import model_files
from stageline.pipeline.partition.layouts import Goal
from stageline.pipeline.partition.network import Ends
from stageline.pipeline.planner.cutting import show_bytes
from stageline.pipeline.tools.candidates import DeviceSlot, Layouts, find_layouts
from stageline.pipeline.tools.profile import take_profile
from stageline.pipeline.tools.subject import Sizes, read_subject
from stageline.pipeline.tools.trial import Candidate, Trial
from stageline.pipeline.tools.workload import Answers

_COLUMNS = "Predicted", "Measured", "Memory", "Resident"
_PROFILE_SECONDS = 2


def main(
    source: str,
    workers: Sequence[DeviceSlot],
    sizes: Sizes,
    goal: Goal,
    lower: Sequence[Precision],
    output: Path,
    html: Path | None,
    as_json: bool,
    force: bool,
) -> None:
    if output.suffix not in (".yaml", ".yml"):
        raise ConfigError(f"cannot write {output}; give -o a .yaml file")
    hosts = [each.device.site for each in workers if isinstance(each.device.site, Host)]
    access = [file for host in hosts for file in (host.token_file, host.ca)]
    read = chain([sizes.sample_file, *access], (each.path for each in model_files(source)))
    check_outputs([("-o", output), ("--html", html)], read)
    for path, comment in (output, YAML), (html, HTML):
        if path and not force:
            check_unedited(path, comment)

    def write(path: Path, text: str, comment: str) -> None:
        if not force:  # the trial takes long enough for someone to edit the file
            check_unedited(path, comment)
        write_output(path, stamped(text, comment))

    with working("reading the model"):
        subject = read_subject(source, sizes, len(workers), goal)
        layouts = find_layouts(subject, workers, goal, lower)
        candidates = Trial(subject, goal, layouts).run()

    report = _Findings(candidates, goal, layouts, subject.answers)
    write(output, report.as_yaml(output.parent), YAML)
    if html:
        config = configure(output)
        with started(config) as pipeline, working("profiling the winner"):
            workload = subject.workload(candidates[0].layout.setting.batch)
            profile = take_profile(pipeline, config, workload, _PROFILE_SECONDS)
        write(html, render_page(profile, report.ranking()), HTML)
    if as_json:
        print_json(report.as_json() | {"written": str(output)})
    else:
        report.show()
        out.print(f"Wrote {output}. Check it with: stageline verify {output}", soft_wrap=True)
        if html:
            out.print(f"Wrote {html}. Open it in a browser.", soft_wrap=True)


def parse_sizes(
    shapes: Sequence[str], sample_file: Path | None, limits: Mapping[str, int | None]
) -> Sizes:
    named = dict(parsed("--shape", each, parse_named_shape) for each in shapes)
    return Sizes(named, sample_file, {k: v for k, v in limits.items() if v is not None})


def parse_workers(
    devices: str, memory: str | None, token_file: Path | None, ca: Path | None
) -> list[DeviceSlot]:
    def parse(text: str) -> Device:
        device, at, address = text.partition("@")
        if not at:
            return parse_device(device)
        if not token_file:
            raise ValueError("a device at a worker needs --token-file")
        return replace(
            parse_device(device), site=Host(str(parse_tcp_address(address)), token_file, ca)
        )

    try:
        listed = list(map(parse, devices.split(",")))
    except ValueError as error:
        raise ConfigError(f"--devices: {str(error).partition(', and put')[0]}") from error
    if memory is None:
        return [DeviceSlot(device) for device in listed]
    try:
        sizes = TypeAdapter(list[Size]).validate_python(memory.split(","))
        sizes *= len(listed) if len(sizes) == 1 else 1
        return [DeviceSlot(*each) for each in zip(listed, sizes, strict=True)]
    except ValueError as error:
        raise ConfigError(
            "--memory: give one size, such as 8GiB, or one for each device"
        ) from error


class _Findings:
    """The outcome of a trial, as a table, as JSON and as a configuration."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        goal: Goal,
        layouts: Layouts,
        answers: Answers | None,
    ) -> None:
        self._candidates, self._goal = candidates, goal
        self._bound, self._network = layouts.lower_bound, layouts.network
        self._winner, self._answers = candidates[0], answers

    def as_json(self) -> dict[str, Any]:
        layouts = [
            {
                "layout": _name(candidate),
                "plain": candidate.layout.is_plain,
                "config": candidate.keys,
                "predicted": candidate.layout.seconds,
                "measured": None if candidate.failure else candidate.seconds,
                "predicted_memory": round(candidate.layout.memory),
                "resident_memory": candidate.resident,
                "failure": candidate.failure or None,
            }
            for candidate in self._candidates
        ]
        links = [
            {
                "from": ends[0] and str(ends[0]),
                "to": ends[1] and str(ends[1]),
                "relayed": ends not in self._network.links,
                "delay": self._network.latency(ends, 0.0),
                "bytes_per_second": 1 / self._network.period(ends, 1.0),
            }
            for ends in permutations(dict.fromkeys(chain(*self._network.links)), 2)
        ]
        return {"goal": self._goal, "lower_bound": self._bound, "layouts": layouts, "links": links}

    def ranking(self) -> Ranking:
        rows, left_out = [], []
        for candidate in self._candidates:
            if candidate.failure:
                left_out.append(f"Left out {_name(candidate)}: {candidate.failure}")
            else:
                speeds = map(self._speed, (candidate.layout.seconds, candidate.seconds))
                memory = map(show_bytes, (candidate.layout.memory, candidate.resident))
                rows.append([_name(candidate), *speeds, *memory])
        hops = dict.fromkeys(ends for each in self._candidates for ends in each.layout.hops)
        links = map(self._link, filter(self._network.route, hops))
        return Ranking(_COLUMNS, rows, [*links, *left_out, *self._conclusions()])

    def show(self) -> None:
        columns, (winner, *others), notes = self.ranking()
        rows = table("Layout", numbers=columns)
        rows.add_row(*winner, style="bold")
        for row in others:
            rows.add_row(*row)
        out.print(rows)
        for line in notes:
            out.print(line)

    def as_yaml(self, folder: Path) -> str:
        """Paths become relative to `folder`, as the file will be read."""
        keys = dict(self._winner.keys)
        for key in {"model", "sample"} & keys.keys():
            if not is_url(keys[key]):
                keys[key] = os.path.relpath(keys[key], folder.resolve())
        if access := keys.get("workers"):
            keys["workers"] = {k: os.path.relpath(v, folder.resolve()) for k, v in access.items()}
        stages = keys.pop("stages")
        text = "".join(f"# {line}\n" for line in self._conclusions()) + _dump(keys) + "stages:\n"
        for stage_keys, stage in zip(stages, self._winner.layout.stages, strict=True):
            size = show_bytes(stage.memory)
            text += f"# {len(stage.nodes)} nodes, about {size} in each worker\n"
            text += _dump([stage_keys])
        return text

    def _conclusions(self) -> list[str]:
        winner = self._winner
        times = winner.layout.seconds, winner.seconds, self._bound
        predicted, measured, bound = map(self._speed, times)
        lines = [
            f"Best for {self._goal}: {_name(winner)}.",
            f"Predicted {predicted} and measured {measured}, which is "
            f"{self._bound / winner.seconds:.0%} as fast as the bound of {bound}.",
        ]
        if answers := self._answers:
            what = f"Tokens a second {answers.fullness}"
            what = "Times between the tokens of one sequence" if self._goal == "latency" else what
            lines.append(f"{what}: {answers}. Memory counts a full cache.")
        if len(winner.layout.stages) == 1:
            lines.append("Splitting does not pay here, so this is one stage.")
        return lines

    def _link(self, ends: Ends) -> str:
        origin, target = (site or "here" for site in ends)
        delay, rate = self._network.latency(ends, 0.0), 1 / self._network.period(ends, 1.0)
        how = "" if ends in self._network.links else ", relayed"
        return f"From {origin} to {target}: {duration(delay)}, {show_bytes(rate)}/s{how}."

    def _speed(self, seconds: float) -> str:
        return duration(seconds) if self._goal == "latency" else f"{1 / seconds:,.1f}/s"


def _name(candidate: Candidate) -> str:
    """Such as "cuda:0 > 2 x cpu, 4 threads, batch 16"."""
    stages = [
        " + ".join(
            f"{stage.devices.count(each)} x {each}".removeprefix("1 x ")
            + f"@{each.site}" * bool(each.site)
            for each in dict.fromkeys(stage.devices)
        )
        for stage in candidate.layout.stages
    ]
    threads, batch = candidate.layout.setting
    notes = [f"{threads} threads"] * (threads > 1) + [f"batch {batch}"] * (batch > 1)
    notes += sorted({each["precision"] for each in candidate.keys["stages"] if "precision" in each})
    return ", ".join([" > ".join(stages), *notes])


def _dump(data: object) -> str:
    return yaml.safe_dump(data, default_flow_style=None, sort_keys=False, allow_unicode=True)
