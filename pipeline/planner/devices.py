"""Finds the devices of this machine and of others, without opening any in this process."""

import logging
from collections.abc import Sequence

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline import remote
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.cores import thread_quota, usable_cores
from stageline.pipeline.core.plan import Cluster, Device, Site
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.stages import survey_here
from stageline.pipeline.stages.stage import DeviceInfo, Found

PROBE_TIMEOUT = 120.0

log = logging.getLogger(__name__)


def find_devices(kind: str) -> Found:
    """The devices of one kind on this machine."""
    if not BACKENDS[kind].is_gpu:  # there is no driver to keep out of this process
        return survey_here(kind)._replace(cores=usable_cores(), quota=thread_quota())
    try:
        with ProbeProcess(PROBE_TIMEOUT) as probe:
            return probe.call(survey_here, kind)
    except ConfigError as error:
        return Found([], str(error))


class Machines:
    """The devices of every machine. Each driver is asked once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Site | None], Found] = {}

    def survey(self, kind: str, site: Site | None) -> Found:
        if (kind, site) not in self._found:
            found = remote.survey(site, kind) if site else find_devices(kind)
            self._found[kind, site] = found
        return self._found[kind, site]

    def learn(self, other: "Machines") -> None:
        self._found |= other._found

    def absence(self, device: Device) -> str | None:
        found = self.survey(device.kind, device.site)
        if device.index < len(found.devices):
            return None
        listed = (f"{device.kind}:{i} ({info.name})" for i, info in enumerate(found.devices))
        where = f" at {device.site}" if device.site else ""
        return f"{device} is absent{where}: {found.reason or 'choose from ' + ', '.join(listed)}"

    def info(self, device: Device) -> DeviceInfo:
        if absence := self.absence(device):
            raise ConfigError(absence)
        return self.survey(device.kind, device.site).devices[device.index]

    def choose(self, stage: str, choices: Sequence[Device]) -> Device:
        """The first that is present."""
        absent: list[str] = []
        for device in choices:
            try:
                absence = self.absence(device)
            except ConfigError as error:
                raise ConfigError(f"stage {stage!r}: {error}") from error
            if absence:
                absent.append(absence)
                continue
            if absent:
                log.warning("stage %r runs on %s, as %s", stage, device, "; and ".join(absent))
            elif len(choices) > 1:
                log.info("stage %r runs on %s, its first choice", stage, device)
            return device
        may_join = any(isinstance(device.site, Cluster) for device in choices)  # as a new node
        raise (Unavailable if may_join else ConfigError)(
            f"stage {stage!r}: {'; and '.join(absent)}"
        )
