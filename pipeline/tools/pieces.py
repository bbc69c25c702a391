"""Measures one model or function on the devices that it may get, and finds its layouts."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import Config
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.plan import CPU
from stageline.pipeline.graph.coupling.finding import Rows
from stageline.pipeline.partition.assign import Cut, assign
from stageline.pipeline.partition.branches import Row, fork
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.layouts import DeviceGroup, Freedom, LayoutSearch
from stageline.pipeline.partition.prediction import Layout, Predictor, Setting, StageLayout
from stageline.pipeline.planner.coupling import judge_model
from stageline.pipeline.planner.cutting import least_memory
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.planner.placing import Placed, place_alone
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import ProbeProcess
from stageline.pipeline.tools.pools import (
    DeviceSlot,
    Pool,
    find_pools,
    has_fixed_replicas,
    is_divisible,
)
from stageline.pipeline.tools.speeds import BATCHES, best_precision, paying_speeds, speed_at
from stageline.pipeline.tools.subject import Unit

log = logging.getLogger(__name__)


class Terms(NamedTuple):
    """What `plan` has to work with."""

    config: Config
    slots: Sequence[DeviceSlot]
    lower: Sequence[Precision]  # those that may be used besides fp32
    machines: Machines
    predictor: Predictor

    def written_batch(self, unit: Unit, stage: Placed) -> int:
        """The requests in one run that the configuration asks for. A lone one runs alone."""
        batching = stage.config.batching or self.config.batching
        if not batching or not unit.rows or self.predictor.goal == "latency":
            return 1
        return max(1, batching.max_size // unit.rows)


@dataclass(frozen=True, eq=False)
class Piece:
    """A function, or nodes that a line of stages is to share, with the ways to run it."""

    unit: Unit
    stages: Sequence[Placed]  # as written; a layout has more only if the last is divisible
    row: Row
    best_first: Sequence[Layout]
    plain: Sequence[Layout]
    lower_bound: float


def function_piece(unit: Unit, terms: Terms, probe: ProbeProcess) -> Piece:
    """It may have a replica for each slot on its device."""
    (stage,) = unit.stages
    log.info("measuring stage %r", stage.config.name)
    batch, placement = terms.written_batch(unit, stage), stage.replicas[0]
    try:
        outputs, timing = probe.run(tasks.time_part, unit.part, placement, unit.sample)
    except ConfigError as error:
        raise ConfigError(f"stage {stage.config.name!r} fails when measured: {error}") from error
    sizes = [batch * sum(a.nbytes for a in each.values()) for each in (unit.sample, outputs)]
    seconds = batch * (timing.compute + timing.copy)
    if batch > 1:
        feeds = unit.sample | {n: np.concatenate([unit.sample[n]] * batch) for n in unit.batched}
        with suppress(ConfigError):  # not every first axis has to be rows
            _, timing = probe.run(tasks.time_part, unit.part, placement, feeds)
            seconds = timing.compute + timing.copy
    cores, most = timing.cpu / (timing.compute + timing.copy), len(stage.replicas)
    if not (has_fixed_replicas(stage.config) or unit.in_order or terms.predictor.goal == "latency"):
        most = max(1, sum(slot.device == placement.device for slot in terms.slots))
    layouts = [
        terms.predictor.layout(
            [StageLayout((placement.device,) * count, seconds, cores)],
            Setting(1, batch),
            sizes,
        )
        for count in range(len(stage.replicas), most + 1)
    ]
    return Piece(unit, [stage], (), layouts[::-1], layouts[:1], layouts[-1].seconds)


class ModelPieces:
    """One model on the devices that its stages may get."""

    def __init__(self, unit: Unit, terms: Terms, probe: ProbeProcess) -> None:
        assert unit.model
        self._unit, self._model, self._terms = unit, unit.model, terms
        self._lines = [
            (row, stages, find_pools(stages, terms.slots, terms.machines))
            for row, stages in self._named_rows()
        ]
        memory = min(
            stage.config.memory or pool.memory
            for *_, pools in self._lines
            for pool in pools
            for stage in pool.takers
        )
        self._profiler = NodeProfiler(probe, unit.model, unit.sample, memory)
        self._freedom = {
            stage.config.name: self._measure(stage, stages, pools)
            for _, stages, pools in self._lines
            for stage in stages
        }
        self._sizes = self._profiler.sizes()

    def in_line(self) -> list[Piece]:
        """One for each run of stages up to a cut that is written."""
        pieces = []
        for row, stages, _ in self._lines:
            freedom = [self._freedom[stage.config.name] for stage in stages]
            pieces.append(self._piece(row, stages, freedom))
            if not pieces[-1].best_first:
                raise self._impossible(row, stages, freedom)
        return pieces

    def in_branches(self, piece: Piece) -> Iterator[list[Piece]]:
        """Other ways to divide it, into pieces of one stage each of which some run side by side."""
        freedom = [self._freedom[stage.config.name] for stage in piece.stages]
        speeds = [g.speeds[g.simplest].seconds for each in freedom for g in each.groups.values()]
        least = np.nan_to_num(np.min(speeds, axis=0), posinf=0).tolist()
        seconds = dict(zip(self._model.graph.nodes, least, strict=True))
        further = range(max(len(self._terms.slots), len(freedom)) - 1)
        for _, rows in zip(further, fork(piece.row, seconds, self._model.specs), strict=False):
            times = len(rows) if freedom[0].divisible else 1
            if len(rows) == len(freedom) * times:
                parts = zip(rows, [*piece.stages] * times, freedom * times, strict=True)
                yield [self._piece(r, [s], [f._replace(divisible=False)]) for r, s, f in parts]

    def _named_rows(self) -> Iterator[tuple[Row, list[Placed]]]:
        model, stages = self._model, self._unit.stages
        cuts = [Cut(stage.config.name, stage.config.until) for stage in stages]
        rows = assign(model.graph, cuts, model.specs, lambda r, n: [r] * len(n), self._unit.cache)
        for row, own in groupby(zip(rows, stages, strict=True), key=lambda each: each[0]):
            yield row, [stage for _, stage in own]

    def _piece(self, row: Row, stages: Sequence[Placed], freedom: Sequence[Freedom]) -> Piece:
        search = LayoutSearch(self._costs(row, freedom), freedom, self._terms.predictor)
        layouts = search.best_first()
        return Piece(self._unit, stages, row, layouts, search.plain(), search.lower_bound())

    def _costs(self, row: Row, freedom: Sequence[Freedom]) -> Costs:
        speeds = [g.speeds[g.simplest] for each in freedom for g in each.groups.values()]
        model = self._model
        return Costs(model.graph, row, model.specs, self._sizes, speeds, self._unit.cache)

    def _measure(self, stage: Placed, line: Sequence[Placed], pools: Sequence[Pool]) -> Freedom:
        cores = self._terms.predictor.overheads.cores
        cpus = sum(pool.devices.count(CPU) for pool in pools)
        threads = sorted({1, *(max(1, cores // count) for count in range(1, cpus + 1))})
        groups = {
            i: self._group(stage, line, pool, threads)
            for i, pool in enumerate(pools)
            if stage in pool.takers
        }
        divisible, count = is_divisible(self._unit.stages), len(stage.replicas)
        if isinstance(stage.config.replicas, list):
            return Freedom(groups, count, 1, divisible)
        fixed = has_fixed_replicas(stage.config) or self._unit.in_order
        return Freedom(groups, 1 if fixed else None, count, divisible)

    def _group(
        self, stage: Placed, line: Sequence[Placed], pool: Pool, threads: Sequence[int]
    ) -> DeviceGroup:
        """Threads are searched only for this machine's CPU. Other workers get their default."""
        terms, device, written = self._terms, pool.devices[0], stage.replicas[0]
        fixed = written.threads if stage.config.threads or stage.config.cores else None

        def measure(precision: Precision, threads: int, batch: int) -> Speed:
            own = fixed or (threads if device == CPU else None)
            alone = place_alone(terms.machines, device, own, precision)
            cores = written.cores if stage.config.cores else alone.cores
            placement = replace(
                written, device=device, cores=cores, threads=alone.threads, precision=precision
            )
            return self._profiler.speed(placement, terms.machines.info(device), batch)

        precision = written.precision
        if "precision" not in stage.config.model_fields_set and not written.provider:
            allowed = [each for each in terms.lower if each in device.backend.precisions]
            precision = best_precision(measure, allowed)
        if terms.config.batching or any(each.config.batching for each in self._unit.stages):
            common = max(terms.written_batch(self._unit, each) for each in line)
            own = terms.written_batch(self._unit, stage)
            speeds = {
                Setting(n, common): speed_at(measure, precision, n, own, common) for n in threads
            }
        else:
            speeds = paying_speeds(measure, precision, threads, BATCHES if self._may_batch else ())
        memory = stage.config.memory or pool.memory
        return DeviceGroup(pool.devices, memory, speeds, precision, fixed)

    @cached_property
    def _may_batch(self) -> bool:
        """Nobody asked for batching here, so only a graph that leaves no doubt gets it."""
        unit, model, config = self._unit, self._model, self._terms.config
        if self._terms.predictor.goal == "latency" or config.state or config.generate:
            return False
        if unit.in_order or not unit.rows or len(unit.batched) < len(unit.sample):
            return False
        most = BATCHES[-1] * max(map(len, unit.sample.values()))
        found = judge_model(model.path, unit.sample, most, model.inputs)
        if found.rows != Rows.INDEPENDENT:
            which = f" in stage {unit.stages[0].config.name!r}" * (len(config.groups) > 1)
            log.warning("planning without batching%s, since %s", which, found.reason)
        return found.rows == Rows.INDEPENDENT

    def _impossible(
        self, row: Row, stages: Sequence[Placed], freedom: Sequence[Freedom]
    ) -> ConfigError:
        names = ", ".join(repr(stage.config.name) for stage in stages)
        which = f"stage{'s' * (len(stages) > 1)} {names}: " * (len(self._terms.config.line) > 1)
        groups = [group for each in freedom for group in each.groups.values()]
        roomy = [
            each._replace(groups={i: replace(g, memory=math.inf) for i, g in each.groups.items()})
            for each in freedom
        ]
        costs, predictor = self._costs(row, freedom), self._terms.predictor
        layouts = LayoutSearch(costs, roomy, predictor._replace(goal="throughput")).best_first()
        if not layouts:
            problem = "there are too few places to cut at; use fewer stages"
            for refusal in (s.refusal for group in groups for s in group.speeds.values()):
                if refusal:
                    problem = f"these devices cannot run every node; add cpu to them ({refusal})"
            return ConfigError(which + problem)
        speeds = {device: g.speeds[g.simplest] for g in groups for device in g.devices}
        longest = max(layouts, key=lambda layout: len(layout.stages))
        enough = least_memory(costs, [costs.seconds(speeds[s.devices[0]]) for s in longest.stages])
        less = "lower --max-context or --max-sequences, " * bool(self._unit.cache)
        more = ", or add devices" * freedom[0].divisible
        return ConfigError(
            f"{which}no layout fits the memory; {less}give each device {enough}{more}"
        )
