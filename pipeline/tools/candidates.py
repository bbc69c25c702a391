"""Measures a model on some devices, and finds the layouts that are worth running for real."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import NamedTuple

from stageline.common.errors import ConfigError
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.plan import CPU, Device, Site
from stageline.pipeline.graph.coupling.finding import Rows
from stageline.pipeline.graph.model import Model
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.layouts import (
    DeviceGroup,
    Goal,
    Layout,
    LayoutSearch,
    Overheads,
    Setting,
)
from stageline.pipeline.partition.network import Network
from stageline.pipeline.planner.coupling import judge_model
from stageline.pipeline.planner.cutting import least_memory
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.planner.network import measure_network
from stageline.pipeline.planner.placing import memory_share, place_alone
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.stages.stage import DeviceInfo
from stageline.pipeline.tools.overheads import measure_overheads
from stageline.pipeline.tools.subject import Subject

MAX_WORKERS = 16
BATCHES = (4, 16, 64)

Measure = Callable[[Precision, int, int], Speed]  # one device, by threads and batch size

_LONGEST_BATCH = 0.5  # seconds; a larger batch would cost more latency than it could be worth
_WORTH_A_LARGER_BATCH = 1.2  # the gain in speed that has to make up for its latency
_WORTH_A_LOWER_PRECISION = 1.1

log = logging.getLogger(__name__)


class DeviceSlot(NamedTuple):
    """One entry of the list of devices: room for one worker there."""

    device: Device
    memory: int | None = None


class Layouts(NamedTuple):
    """What the cost model predicts, before any layout runs."""

    best_first: list[Layout]
    plain: list[Layout]
    lower_bound: float
    precisions: dict[Device, Precision]
    network: Network


def find_layouts(
    subject: Subject,
    workers: Sequence[DeviceSlot],
    goal: Goal,
    lower: Sequence[Precision],
) -> Layouts:
    """`lower` are the precisions that may be used besides fp32."""
    if len(workers) > MAX_WORKERS:
        raise ConfigError(f"{len(workers)} devices are too many to search; give {MAX_WORKERS}")
    model, sample = subject.model, subject.sample
    machines, listed = Machines(), [worker.device for worker in workers]
    alike: dict[tuple[DeviceInfo, float, Site | None], list[Device]] = {}
    for device, limit in workers:
        info = machines.info(device)
        memory = limit or memory_share(device, info, listed)
        alike.setdefault((info, memory, device.site), []).append(device)

    def measure(device: Device, precision: Precision, threads: int, batch: int) -> Speed:
        """Threads are searched only for this machine's CPU. Other workers get their default."""
        placement = place_alone(machines, device, threads if device == CPU else None, precision)
        return profiler.speed(placement, machines.info(device), batch)

    overheads = measure_overheads()
    network = measure_network(permutations([None, *(device.site for device in listed)], 2))
    threads = {1, *(max(1, overheads.cores // count) for count in range(1, listed.count(CPU) + 1))}
    may_batch = goal == "throughput" and not subject.cache and _can_batch(model, sample)
    batches = BATCHES if may_batch else ()
    groups, precisions = [], dict[Device, Precision]()
    with ProbeProcess() as probe:
        profiler = NodeProfiler(probe, model, sample, min(memory for _, memory, _ in alike))
        for (_, memory, _), devices in alike.items():
            on_device = partial(measure, devices[0])
            allowed = [each for each in lower if each in devices[0].backend.precisions]
            precision = _best_precision(on_device, allowed)
            speeds = _speeds(on_device, precision, sorted(threads), batches)
            groups.append(DeviceGroup(tuple(devices), memory, speeds))
            precisions |= dict.fromkeys(devices, precision)
        sizes = profiler.sizes()

    unbatched = [group.speeds[Setting(1, 1)] for group in groups]
    costs = Costs(model.graph, model.graph.nodes, model.specs, sizes, unbatched, subject.cache)
    log.info("searching")
    search = LayoutSearch(costs, groups, overheads, network, goal)
    best_first, plain = (
        [replace(layout, seconds=layout.seconds / subject.results) for layout in layouts]
        for layouts in (search.best_first(), search.plain())
    )
    if not best_first:
        raise _impossible(costs, groups, overheads, network, bool(subject.cache))
    return Layouts(best_first, plain, search.lower_bound() / subject.results, precisions, network)


def _can_batch(model: Model, sample: Arrays) -> bool:
    """Nobody asked for batching here, so only a graph that leaves no doubt gets it."""
    if not sample or not all(spec.has_rows(sample[spec.name]) for spec in model.inputs):
        return False
    found = judge_model(
        model.path, sample, BATCHES[-1] * max(map(len, sample.values())), model.inputs
    )
    if found.rows != Rows.INDEPENDENT:
        log.warning("planning without batching, since %s", found.reason)
    return found.rows == Rows.INDEPENDENT


def _best_precision(measure: Measure, lower: Sequence[Precision]) -> Precision:
    seconds: dict[Precision, float] = {"fp32": _total(measure("fp32", 1, 1))}
    for precision in lower:
        try:
            speed = measure(precision, 1, 1)
        except ConfigError as error:  # the processor lacks it, for one
            log.warning("planning without it: %s", error.__cause__ or error)
            continue
        if all(map(math.isfinite, speed.seconds)):
            seconds.setdefault(precision, _total(speed) * _WORTH_A_LOWER_PRECISION)
    return min(seconds, key=seconds.__getitem__)


def _speeds(
    measure: Measure, precision: Precision, thread_counts: Sequence[int], batches: Sequence[int]
) -> dict[Setting, Speed]:
    """Batches grow for as long as that pays."""
    speeds = {}
    for threads in thread_counts:
        speed = speeds[Setting(threads, 1)] = measure(precision, threads, 1)
        each = _total(speed)
        for batch in batches:
            if each * batch > _LONGEST_BATCH:
                break
            try:
                speed = measure(precision, threads, batch)
            except ConfigError:  # its first axis is not a batch, or the device is out of memory
                break
            if _total(speed) / batch * _WORTH_A_LARGER_BATCH > each:
                break
            speeds[Setting(threads, batch)], each = speed, _total(speed) / batch
    return speeds


def _total(speed: Speed) -> float:
    return sum(filter(math.isfinite, speed.seconds))


def _impossible(
    costs: Costs,
    groups: Sequence[DeviceGroup],
    overheads: Overheads,
    network: Network,
    has_cache: bool,
) -> ConfigError:
    roomy = [replace(group, memory=math.inf) for group in groups]
    layouts = LayoutSearch(costs, roomy, overheads, network, "throughput").best_first()
    if not layouts:
        refusal = next(s.refusal for group in groups for s in group.speeds.values() if s.refusal)
        return ConfigError(f"these devices cannot run every node; add cpu to them ({refusal})")
    by_device = {device: group for group in groups for device in group.devices}
    longest = max(layouts, key=lambda layout: len(layout.stages))
    speeds = [by_device[stage.devices[0]].speeds[Setting(1, 1)] for stage in longest.stages]
    enough = least_memory(costs, list(map(costs.seconds, speeds)))
    less = "lower --max-context or --max-sequences, " * has_cache
    return ConfigError(
        f"no layout fits the memory; {less}give each device {enough}, or add devices"
    )
