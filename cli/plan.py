"""`stageline plan`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from pydantic import TypeAdapter

from stageline.cli.findings import Findings
from stageline.cli.outfile import check_outputs, write_output
from stageline.cli.page import render_page
from stageline.cli.planfile import SUFFIXES, Flags, is_config, read_config, settle_inputs
from stageline.cli.stamp import HTML, YAML, check_unedited, stamped
from stageline.cli.target import started
from stageline.cli.terminal import out, parsed, print_json, working
from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config, Size
from stageline.pipeline.config.sources import config_files
from stageline.pipeline.config.values import parse_device, parse_named_shape, parse_tcp_address
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.plan import Device, Host
from stageline.pipeline.partition.prediction import Goal
from stageline.pipeline.tools.candidates import find_layouts
from stageline.pipeline.tools.padding import try_padding
from stageline.pipeline.tools.pools import DeviceSlot, default_devices
from stageline.pipeline.tools.profile import take_profile
from stageline.pipeline.tools.subject import read_subject
from stageline.pipeline.tools.trial import Trial

_PROFILE_SECONDS = 2


def main(
    source: str,
    devices: str | None,
    memory: str | None,
    flags: Flags,
    goal: Goal,
    lower: Sequence[Precision],
    output: Path | None,
    html: Path | None,
    as_json: bool,
    force: bool,
) -> None:
    file = Path(source) if is_config(source) else None
    output = output or (file.with_suffix(".planned.yaml") if file else Path("pipeline.yaml"))
    if output.suffix not in SUFFIXES:
        raise ConfigError(f"cannot write {output}; give -o a .yaml file")
    config = read_config(source, flags)
    slots = _parse_slots(devices, memory, config, flags)
    read = chain([file, flags.token_file, flags.ca], config_files(config))
    check_outputs([("-o", output), ("--html", html)], read)
    for path, comment in (output, YAML), (html, HTML):
        if path and not force:
            check_unedited(path, comment)

    def write(path: Path, text: str, comment: str) -> None:
        if not force:  # the trial takes long enough for someone to edit the file
            check_unedited(path, comment)
        write_output(path, stamped(text, comment))

    with working("reading the model"):
        logging.getLogger("stageline").handlers[-1].addFilter(_Once())
        subject = read_subject(config if file else settle_inputs(config), len(slots), goal)
        shortlist = find_layouts(subject, slots, goal, lower)
        winner, *_ = candidates = Trial(subject.load, goal).rank(shortlist)
        padding = try_padding(subject, winner) if goal == "throughput" else None
        if padding and padding.pays:
            winner.keys = padding.keys

    report = Findings(subject, goal, shortlist, candidates, padding)
    write(output, report.as_yaml(output.parent), YAML)
    if html:
        with started(winner.config) as pipeline, working("profiling the winner"):
            workload = winner.proposal.filling(subject.load)
            profile = take_profile(pipeline, winner.config, workload, _PROFILE_SECONDS)
        write(html, render_page(profile, report.ranking()), HTML)
    if as_json:
        print_json(report.as_json() | {"written": str(output)})
    else:
        report.show()
        out.print(f"Wrote {output}. Check it with: stageline verify {output}", soft_wrap=True)
        if html:
            out.print(f"Wrote {html}. Open it in a browser.", soft_wrap=True)


def parse_flags(
    shapes: Sequence[str],
    sample_file: Path | None,
    limits: Mapping[str, int | None],
    token_file: Path | None,
    ca: Path | None,
) -> Flags:
    named = dict(parsed("--shape", each, parse_named_shape) for each in shapes)
    generate = {key: limit for key, limit in limits.items() if limit is not None}
    return Flags(named, sample_file, generate, token_file, ca)


def _parse_slots(
    devices: str | None, memory: str | None, config: Config, flags: Flags
) -> list[DeviceSlot]:
    access = config.workers or flags

    def parse(text: str) -> Device:
        name, at, address = text.partition("@")
        device = parse_device(name, advice=", with commas between several")
        if not at:
            return device
        if not access.token_file:
            raise ValueError("a device at a worker needs --token-file")
        files = access.token_file.absolute(), access.ca and access.ca.absolute()
        return replace(device, site=Host(str(parse_tcp_address(address)), *files))

    try:
        listed = default_devices() if devices is None else list(map(parse, devices.split(",")))
    except ValueError as error:
        raise ConfigError(f"--devices: {error}") from error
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


class _Once(logging.Filter):
    """A log filter that drops repeated warnings, since every layout that starts gives them."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        known = (message := record.getMessage()) in self._seen
        self._seen.add(message)
        return record.levelno < logging.WARNING or not known
