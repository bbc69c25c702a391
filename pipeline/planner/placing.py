"""Gives each stage its devices, cores and threads, on whichever machine it is to run."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config, StageConfig
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.cores import Demand, Share, share_cores, usable_cores
from stageline.pipeline.core.plan import CPU, Cluster, Device, Host, Placement, Site
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.stages import cpu
from stageline.pipeline.stages.stage import DeviceInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    """A stage whose devices and cores are settled."""

    config: StageConfig
    replicas: list[Placement]
    devices: list[DeviceInfo]  # of each replica
    absence: str = ""  # why it has neither; a bundle whose cuts are named needs none

    @property
    def memory(self) -> float:
        """What each replica may use."""
        on = [replica.device for replica in self.replicas]
        shares = (memory_share(*each, on) for each in zip(on, self.devices, strict=True))
        return self.config.memory or min(shares, default=math.inf)


def memory_share(device: Device, info: DeviceInfo, everyone: Sequence[Device]) -> float:
    """The workers on one device share what it has. In a cluster, each finds its own."""
    return info.memory / (1 if isinstance(device.site, Cluster) else everyone.count(device))


def place(config: Config) -> list[Placed]:
    machines = Machines()
    return _settle(machines, [(stage, _choose(machines, config, stage)) for stage in config.line])


def place_present(config: Config) -> list[Placed]:
    """A stage that cannot be placed beside those before it gets an `absence` instead."""
    machines, placed = Machines(), dict[str, Placed]()
    present: list[tuple[StageConfig, list[Device]]] = []
    for stage in config.line:
        try:
            more = [*present, (stage, _choose(machines, config, stage))]
            placed |= {each.config.name: each for each in _settle(machines, more)}
            present = more
        except ConfigError as error:
            placed[stage.name] = Placed(stage, [], [], absence=str(error))
    return list(placed.values())


def place_alone(
    machines: Machines, device: Device, threads: int | None, precision: Precision
) -> Placement:
    """For a stage that has its machine to itself, as one does while `plan` measures."""
    stage = StageConfig.model_construct(threads=threads, precision=precision)
    return _settle(machines, [(stage, [device])])[0].replicas[0]


def _settle(machines: Machines, line: Sequence[tuple[StageConfig, list[Device]]]) -> list[Placed]:
    shares: dict[str, list[Share]] = {}
    for site in dict.fromkeys(own[0].site for _, own in line):
        demands = [
            Demand(
                stage.name, [_needs_cores(stage, each) for each in own], stage.cores, stage.threads
            )
            for stage, own in line
            if own[0].site == site
        ]
        shares |= zip(
            (each.stage for each in demands), _share(machines, site, demands), strict=True
        )
    return [
        Placed(
            stage,
            [_placement(stage, *each) for each in zip(own, shares[stage.name], strict=True)],
            list(map(machines.info, own)),
        )
        for stage, own in line
    ]


def present_gpus(config: Config) -> list[list[Placement]]:
    """For each stage of this machine, every GPU that it may get and that is here."""
    machines, share, found = Machines(), Share(usable_cores(), 1), []
    for stage in config.line:
        named = stage.replicas if isinstance(stage.replicas, list) else stage.device
        gpus = [each for each in dict.fromkeys(named) if each.backend.is_gpu and not stage.host]
        found.append(
            [_placement(stage, each, share) for each in gpus if not machines.absence(each)]
        )
    return found


def _choose(machines: Machines, config: Config, stage: StageConfig) -> list[Device]:
    def first(choices: Sequence[Device]) -> Device:
        sited = [replace(each, site=_site(config, stage, each)) for each in choices]
        return machines.choose(stage.name, sited)

    if isinstance(stage.replicas, list):
        return [first([device]) for device in stage.replicas]
    return [first(stage.device)] * stage.replicas


def _site(config: Config, stage: StageConfig, device: Device) -> Site | None:
    if stage.host:
        assert config.workers
        return Host(
            str(stage.host), config.workers.token_file, config.workers.ca, config.load_timeout
        )
    if not config.cluster:
        return None
    cpus = stage.threads or int(_needs_cores(stage, device))
    needs = {"CPU": cpus, "GPU": device.backend.ray_gpus, **stage.resources}
    return Cluster(
        config.cluster.ray, tuple(each for each in needs.items() if each[1]), config.load_timeout
    )


def _share(machines: Machines, site: Site | None, demands: Sequence[Demand]) -> list[list[Share]]:
    if isinstance(site, Cluster):  # Ray counts cores, and does not hand out particular ones
        return [[Share([], each.threads or 1)] * len(each.needs_cores) for each in demands]
    machine = machines.survey(CPU.kind, site)
    return share_cores(demands, machine.cores, machine.quota)


def _placement(stage: StageConfig, device: Device, share: Share) -> Placement:
    """A lower precision is a permission, which one of several possible devices may not take up."""
    if (precision := stage.precision) not in device.backend.precisions:
        log.info("stage %r runs in fp32, since %s has no %s", stage.name, device, precision)
        precision = "fp32"
    if precision == "bf16" and not device.site:  # another machine says so when it loads the stage
        try:
            cpu.check_bf16()
        except ConfigError as error:
            raise ConfigError(f"stage {stage.name!r}: {error}") from error
    return Placement(device, share.cores, share.threads, stage.capture, precision, stage.strict)


def _needs_cores(stage: StageConfig, device: Device) -> bool:
    """A function is light as a rule, and would only take cores away from the model."""
    return device.backend.needs_cores and bool(stage.cores or not stage.python)
