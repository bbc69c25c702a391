"""Finds the devices of this machine, without opening any in this process."""

import json
import logging
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stageline.pipeline.config import StageConfig
from stageline.pipeline.interpreter import describe_exit, start_module
from stageline.pipeline.plan import Device
from stageline.pipeline.stages.stage import DeviceInfo
from stageline.proto.errors import ConfigError

PROBE_TIMEOUT = 120.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    """The devices of one kind, or why there are none."""

    devices: list[DeviceInfo]
    reason: str = ""


def find_devices(kind: str) -> Found:
    with start_module(
        "stageline.pipeline.stages", kind, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as probe:
        try:
            output, _ = probe.communicate(timeout=PROBE_TIMEOUT)
        except subprocess.TimeoutExpired:
            return Found([], f"its driver did not answer within {PROBE_TIMEOUT:g} s")
        finally:
            probe.kill()
    if probe.returncode:
        return Found([], f"the process that asked its driver {describe_exit(probe.returncode)}")
    answer = json.loads(output.splitlines()[-1])  # drivers may print before it
    return Found([DeviceInfo(*device) for device in answer["devices"]], answer["reason"])


def choose_devices(stages: Iterable[StageConfig]) -> list[Device]:
    """For each stage, the first of its devices that is present."""
    found: dict[str, Found] = {}
    return [_choose(stage.name, stage.device, found) for stage in stages]


def _choose(stage: str, choices: Sequence[Device], found: dict[str, Found]) -> Device:
    absent: list[str] = []
    for device in choices:
        if why := _why_absent(device, found):
            absent.append(f"{device} is absent: {why}")
            continue
        if absent:
            log.warning("stage %r runs on %s, as %s", stage, device, "; and ".join(absent))
        elif len(choices) > 1:
            log.info("stage %r runs on %s, its first choice", stage, device)
        return device
    raise ConfigError(f"stage {stage!r}: {'; and '.join(absent)}")


def _why_absent(device: Device, found: dict[str, Found]) -> str:
    if device.kind == "cpu":
        return ""
    if device.kind not in found:
        found[device.kind] = find_devices(device.kind)
    present = found[device.kind].devices
    if device.index < len(present):
        return ""
    listed = ", ".join(f"{device.kind}:{i} ({info.name})" for i, info in enumerate(present))
    return found[device.kind].reason or f"choose from {listed}"
