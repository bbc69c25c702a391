"""Finds the devices of this machine, without opening any in this process."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from stageline.pipeline import trials
from stageline.pipeline.lab import Lab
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
    if kind == "cpu":  # there is no driver to keep out of this process
        return Found(trials.probe(kind))
    try:
        with Lab(PROBE_TIMEOUT) as lab:
            return Found(lab.call(trials.probe, kind))
    except ConfigError as error:
        return Found([], str(error))


class Machine:
    """Asks each driver once."""

    def __init__(self) -> None:
        self._found: dict[str, Found] = {}

    def info(self, device: Device) -> DeviceInfo:
        if device.kind not in self._found:
            self._found[device.kind] = find_devices(device.kind)
        found = self._found[device.kind]
        if device.index < len(found.devices):
            return found.devices[device.index]
        listed = (f"{device.kind}:{i} ({info.name})" for i, info in enumerate(found.devices))
        raise ConfigError(
            f"{device} is absent: {found.reason or 'choose from ' + ', '.join(listed)}"
        )

    def choose(self, stage: str, choices: Sequence[Device]) -> Device:
        """The first that is present."""
        absent: list[str] = []
        for device in choices:
            try:
                self.info(device)
            except ConfigError as error:
                absent.append(str(error))
                continue
            if absent:
                log.warning("stage %r runs on %s, as %s", stage, device, "; and ".join(absent))
            elif len(choices) > 1:
                log.info("stage %r runs on %s, its first choice", stage, device)
            return device
        raise ConfigError(f"stage {stage!r}: {'; and '.join(absent)}")
