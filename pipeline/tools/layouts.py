"""Measures a model on some devices, and finds the layouts that are worth running for real."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stageline.common.errors import ConfigError
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.cores import Demand, share_cores, usable_cores
from stageline.pipeline.core.plan import CPU, Device, Placement, Site
from stageline.pipeline.graph.coupling.tensor import Rows
from stageline.pipeline.graph.model import Model
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.search import (
    DeviceGroup,
    Goal,
    Layout,
    Overheads,
    Search,
    Setting,
)
from stageline.pipeline.planner.coupling import judge_model
from stageline.pipeline.planner.cutting import least_memory
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.planner.placing import memory_share
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.stages import cpu
from stageline.pipeline.stages.stage import DeviceInfo
from stageline.pipeline.tools.overheads import measure_host

MAX_WORKERS = 16
BATCHES = (4, 16, 64)

_LONGEST_BATCH = 0.5  # seconds; a larger batch would cost more latency than it could be worth
_WORTH_A_LARGER_BATCH = 1.2  # the gain in speed that has to make up for its latency
_WORTH_A_LOWER_PRECISION = 1.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceSlot:
    """One entry of the list of devices: leave for one worker to run there."""

    device: Device
    memory: int | None = None


@dataclass(frozen=True)
class Layouts:
    best_first: list[Layout]
    plain: list[Layout]
    lower_bound: float
    precisions: dict[Device, Precision]


def find_layouts(
    model: Model,
    sample: Arrays,
    workers: Sequence[DeviceSlot],
    goal: Goal,
    lower: Sequence[Precision],
) -> Layouts:
    """`lower` are the precisions that may be used besides fp32."""
    if len(workers) > MAX_WORKERS:
        raise ConfigError(f"{len(workers)} devices are too many to search; give {MAX_WORKERS}")
    machines, listed = Machines(), [worker.device for worker in workers]
    alike: dict[tuple[DeviceInfo, float, Site | None], list[Device]] = {}
    for device, worker in zip(listed, workers, strict=True):
        info = machines.info(device)
        memory = worker.memory or memory_share(device, info, listed)
        alike.setdefault((info, memory, device.site), []).append(device)

    def placement(device: Device, threads: int, precision: Precision = "fp32") -> Placement:
        """Only a CPU worker has threads. One on another machine gets all of that one's cores."""
        if not device.site:
            threads = threads if device.backend.needs_cores else 1
            return Placement(device, usable_cores(), threads, precision=precision)
        there = machines.survey(CPU.kind, device.site)
        demand = Demand("", [device.backend.needs_cores])
        ((share,),) = share_cores([demand], there.cores, there.quota)
        return Placement(device, share.cores, share.threads, precision=precision)

    host = measure_host()
    profiler = NodeProfiler(model, sample, min(memory for _, memory, _ in alike))
    on_cpu = listed.count(CPU)
    threads = sorted({1, *(max(1, host.cores // count) for count in range(1, on_cpu + 1))})
    can_batch = goal == "throughput" and _can_batch(model, sample)
    fleets, precisions = [], dict[Device, Precision]()
    for (info, memory, _), devices in alike.items():
        precision = _best_precision(profiler, placement(devices[0], 1), info, lower)
        by_threads = {n: placement(devices[0], n, precision) for n in threads}
        fleets.append(
            DeviceGroup(tuple(devices), memory, _speeds(profiler, by_threads, info, can_batch))
        )
        precisions |= dict.fromkeys(devices, precision)

    unbatched = [fleet.speeds[Setting(1, 1)] for fleet in fleets]
    costs = Costs(model.graph, model.graph.nodes, model.specs, profiler.sizes(), unbatched)
    log.info("searching")
    search = Search(costs, fleets, host, goal)
    if best_first := search.best_first():
        return Layouts(best_first, search.plain(), search.lower_bound(), precisions)
    raise _impossible(costs, fleets, host)


def _can_batch(model: Model, sample: Arrays) -> bool:
    """Nobody asked for batching here, so only a graph that leaves no doubt gets it."""
    if not sample or not all(spec.has_rows(sample[spec.name]) for spec in model.inputs):
        return False
    found = judge_model(model.path, sample, BATCHES[-1] * max(map(len, sample.values())))
    if found.rows != Rows.INDEPENDENT:
        log.warning("planning without batching, since %s", found.reason)
    return found.rows == Rows.INDEPENDENT


def _best_precision(
    profiler: NodeProfiler, placement: Placement, info: DeviceInfo, lower: Sequence[Precision]
) -> Precision:
    seconds: dict[Precision, float] = {"fp32": _total(profiler.speed(placement, info))}
    for precision in (each for each in lower if each in placement.device.backend.precisions):
        try:
            if precision == "bf16" and not placement.device.site:
                cpu.check_bf16()
        except ConfigError as error:
            log.warning("planning without it: %s", error)
            continue
        speed = profiler.speed(replace(placement, precision=precision), info)
        if all(map(math.isfinite, speed.seconds)):
            seconds.setdefault(precision, _total(speed) * _WORTH_A_LOWER_PRECISION)
    return min(seconds, key=seconds.__getitem__)


def _speeds(
    profiler: NodeProfiler, by_threads: Mapping[int, Placement], info: DeviceInfo, can_batch: bool
) -> dict[Setting, Speed]:
    """Batches grow for as long as that pays."""
    speeds = {}
    for threads, placement in by_threads.items():
        speed = speeds[Setting(threads, 1)] = profiler.speed(placement, info)
        each = _total(speed)
        for batch in BATCHES if can_batch else ():
            if each * batch > _LONGEST_BATCH:
                break
            try:
                speed = profiler.speed(placement, info, batch)
            except ConfigError:  # its first axis is not a batch, or the device is out of memory
                break
            if _total(speed) / batch * _WORTH_A_LARGER_BATCH > each:
                break
            speeds[Setting(threads, batch)], each = speed, _total(speed) / batch
    return speeds


def _total(speed: Speed) -> float:
    return sum(filter(math.isfinite, speed.seconds))


def _impossible(costs: Costs, fleets: Sequence[DeviceGroup], host: Overheads) -> ConfigError:
    roomy = [DeviceGroup(fleet.devices, math.inf, fleet.speeds) for fleet in fleets]
    layouts = Search(costs, roomy, host, "throughput").best_first()
    if not layouts:
        refusal = next(s.refusal for fleet in fleets for s in fleet.speeds.values() if s.refusal)
        return ConfigError(f"these devices cannot run every node; add cpu to them ({refusal})")
    by_device = {device: fleet for fleet in fleets for device in fleet.devices}
    longest = max(layouts, key=lambda layout: len(layout.seats))
    speeds = [by_device[seat.devices[0]].speeds[Setting(1, 1)] for seat in longest.seats]
    enough = least_memory(costs, list(map(costs.seconds, speeds)))
    return ConfigError(f"no layout fits the memory; give each device {enough}, or add devices")
