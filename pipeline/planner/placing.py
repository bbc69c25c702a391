"""Gives each stage its devices, cores and threads, on whichever machine it is to run."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config, StageConfig
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.cores import Demand, Share, share_cores, usable_cores
from stageline.pipeline.core.plan import (
    CPU,
    Cluster,
    Device,
    Host,
    Placement,
    Plan,
    Provider,
    Site,
    StagePlan,
)
from stageline.pipeline.core.providers import find_plug_in
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.stages import cpu
from stageline.pipeline.stages.stage import DeviceInfo

Claim = tuple[StageConfig, list[Device]]  # a stage, and the device of each of its replicas

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    """A stage whose devices and cores are settled."""

    config: StageConfig
    replicas: list[Placement]
    devices: list[DeviceInfo]  # of each replica
    absence: str = ""  # why it has no replicas; a bundle whose cuts are named needs none
    slowdown: float = 1  # how many times longer it takes than was measured
    taken: int = 0  # bytes of each replica's share of its device, by other pipelines

    @property
    def memory(self) -> float:
        """What each replica may use."""
        on = [replica.device for replica in self.replicas]
        shares = (memory_share(*each, on) for each in zip(on, self.devices, strict=True))
        return self.config.memory or max(0, min(shares, default=math.inf) - self.taken)


def memory_share(device: Device, info: DeviceInfo, everyone: Sequence[Device]) -> float:
    """The workers on one device share what it has. In a cluster, each finds its own."""
    return info.memory / (1 if isinstance(device.site, Cluster) else everyone.count(device))


def weight_bytes(stage: StagePlan) -> int:
    return sum(file.stat().st_size for file in stage.part.files)


class Allotment:
    """The machines' cores and memory, shared out among pipelines. One caller at a time."""

    def __init__(self) -> None:
        self._machines = Machines()
        self._claims: dict[str, list[Claim]] = {}  # by pipeline
        self._held: dict[str, Counter[Device]] = {}

    def claim(self, name: str, config: Config) -> None:
        """Count its workers in. Raises ConfigError if it could not be placed even alone."""
        machines = Machines()  # a device may have come since the last time
        own = _choose_all(machines, config)
        _share_cores(machines, own)
        self._machines.learn(machines)
        self._claims[name] = own

    def place(self, name: str) -> list[Placed]:
        """With its share of the cores, and the memory that those which have loaded have left."""
        owners = [each for each, own in self._claims.items() for _ in own]
        shares = _share_cores(self._machines, [*chain(*self._claims.values())])
        own = [share for share, owner in zip(shares, owners, strict=True) if owner == name]
        held = sum((each for other, each in self._held.items() if other != name), Counter[Device]())
        return [
            replace(
                _placed(self._machines, (stage, devices), share),
                taken=max(held[each] // devices.count(each) for each in devices),
            )
            for (stage, devices), share in zip(self._claims[name], own, strict=True)
        ]

    def hold(self, name: str, config: Config, plan: Plan) -> None:
        """A stage that has loaded takes its `memory` if it names any, and else its weights."""
        held = self._held[name] = Counter[Device]()
        named = {stage.name: stage.memory for stage in config.line}
        for stage in plan.stages:
            for replica in () if isinstance(stage.site, Cluster) else stage.replicas:
                held[replica.device] += named[stage.name] or weight_bytes(stage)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        claims = self._claims.copy()
        try:
            yield
        except BaseException:
            self._claims = claims
            raise


def place(config: Config) -> list[Placed]:
    machines = Machines()
    return _settle(machines, _choose_all(machines, config))


def place_present(config: Config) -> list[Placed]:
    """A stage that cannot be placed beside those before it gets an `absence` instead."""
    machines, placed = Machines(), dict[str, Placed]()
    present: list[Claim] = []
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


def _settle(machines: Machines, line: Sequence[Claim]) -> list[Placed]:
    shares = _share_cores(machines, line)
    return [_placed(machines, *each) for each in zip(line, shares, strict=True)]


def _share_cores(machines: Machines, line: Sequence[Claim]) -> list[list[Share]]:
    """By stage and replica."""
    sites = [devices[0].site for _, devices in line]
    demands = [
        Demand(stage.name, [_needs_cores(stage, each) for each in own], stage.cores, stage.threads)
        for stage, own in line
    ]
    shares = {
        site: iter(
            _share(machines, site, [d for d, s in zip(demands, sites, strict=True) if s == site])
        )
        for site in dict.fromkeys(sites)
    }
    return [next(shares[site]) for site in sites]


def _placed(machines: Machines, claim: Claim, shares: Sequence[Share]) -> Placed:
    stage, devices = claim
    replicas = [_placement(stage, *each) for each in zip(devices, shares, strict=True)]
    return Placed(stage, replicas, list(map(machines.info, devices)))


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


def _choose_all(machines: Machines, config: Config) -> list[Claim]:
    return [(stage, _choose(machines, config, stage)) for stage in config.line]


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
    precision, keys = stage.precision, stage.provider
    provider = Provider(keys.name, tuple(keys.options.items())) if keys else None
    if not provider and precision not in device.backend.precisions:
        log.info("stage %r runs in fp32, since %s has no %s", stage.name, device, precision)
        precision = "fp32"
    try:  # another machine says so when it loads the stage
        if provider and not device.site:
            find_plug_in(provider)
        elif precision == "bf16" and not device.site:
            cpu.check_bf16()
    except ConfigError as error:
        raise ConfigError(f"stage {stage.name!r}: {error}") from error
    settings = stage.capture, precision, stage.strict, provider
    return Placement(device, share.cores, share.threads, *settings)


def _needs_cores(stage: StageConfig, device: Device) -> bool:
    """A function or a provider is light as a rule, and would only take cores from the others."""
    return device.backend.needs_cores and bool(stage.cores or not (stage.python or stage.provider))
