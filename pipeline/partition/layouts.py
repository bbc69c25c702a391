"""Ranks a row's layouts: cuts, the order of devices, replicas, threads and batch size together."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.plan import CPU, Device, Site
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.network import Ends
from stageline.pipeline.partition.places import Floats
from stageline.pipeline.partition.prediction import Layout, Predictor, Setting, StageLayout
from stageline.pipeline.partition.search import SLOWEST, TOTAL, balance_linked, search

_FINALISTS = 12  # for each thread count and batch size
_EXHAUSTIVE, _BEAM = 512, 16  # past so many possible tips, the search has a beam


@dataclass(frozen=True, eq=False)
class DeviceGroup:
    """Workers that are interchangeable: one on each of `devices`, which may repeat."""

    devices: tuple[Device, ...]
    memory: float  # for each
    speeds: Mapping[Setting, Speed]
    precision: Precision = "fp32"
    threads: int | None = None  # if fixed, its speeds are the same for any setting's

    @property
    def on_cpu(self) -> bool:
        """Whether they use this machine's cores. Another machine's CPU counts like a GPU."""
        return self.devices[0] == CPU

    @property
    def site(self) -> Site | None:
        return self.devices[0].site

    @property
    def simplest(self) -> Setting:
        return min(self.speeds)


class Freedom(NamedTuple):
    """What the configuration leaves open for one stage."""

    groups: Mapping[int, DeviceGroup]  # by pool: the stages of a line share each pool's devices
    devices: int | None = None  # how many it takes of a pool's, if that is fixed
    copies: int = 1  # its replicas on each of those
    divisible: bool = True  # it may become several stages, each with this freedom


class _Workers(NamedTuple):
    """The workers of one stage."""

    pool: int
    group: DeviceGroup
    devices: int
    copies: int


class _Tip(NamedTuple):
    """The end of a partial line of stages: all that decides how it can go on."""

    used: tuple[int, ...]  # the devices of each pool
    site: Site | None  # of its last stage
    stage: int  # the index of the configured stage that comes next


class LayoutSearch:
    """The layouts that some stages' freedom allows, as the cost model predicts them."""

    def __init__(self, costs: Costs, stages: Sequence[Freedom], predictor: Predictor) -> None:
        self._costs, self._stages, self._predictor = costs, stages, predictor
        self._overheads, self._network, self._goal = predictor
        self._pools = {pool: group for stage in stages for pool, group in stage.groups.items()}
        self._combine = SLOWEST if self._goal == "throughput" else TOTAL
        self._tables = {
            (group, setting): costs.seconds(speed, setting.batch, group.memory)
            for stage in stages
            for group in stage.groups.values()
            for setting, speed in group.speeds.items()
        }

    def best_first(self) -> list[Layout]:
        settings = sorted({setting for _, setting in self._tables})
        lines = ((line, each) for each in settings for line in self._finalists(each))
        return sorted(dict.fromkeys(self._lay_out_all(lines)), key=lambda layout: layout.seconds)

    def plain(self) -> list[Layout]:
        """What one would try without cutting: one worker with all threads, and whole replicas.

        Of several stages, it is the best layout with the fewest workers.
        """
        stage, *others = self._stages
        if others:
            layouts = self.best_first()
            return sorted(layouts, key=lambda each: (each.setting.batch, each.workers))[:1]
        lines = []
        for pool, group in stage.groups.items():
            most = len(group.devices) if self._goal == "throughput" else 1
            for count in {stage.devices or 1, stage.devices or most}:
                threads = max(1, self._overheads.cores // (count * stage.copies))
                setting = group.simplest._replace(threads=threads)
                setting = setting if setting in group.speeds else group.simplest
                lines.append(([_Workers(pool, group, count, stage.copies)], setting))
        return self._lay_out_all(lines)

    def lower_bound(self) -> float:
        """The seconds that no layout beats at the measured speeds: cuts and queues cost nothing."""
        per_request = {
            pool: np.min(
                [
                    self._costs.of_row(speed) / setting.batch * self._occupies(group, setting)
                    for stage in self._stages
                    if (group := stage.groups.get(pool))
                    for setting, speed in group.speeds.items()
                ],
                axis=0,
            )
            for pool in self._pools
        }
        if self._goal == "latency":
            return float(np.min(list(per_request.values()), axis=0).sum())
        # Charge each node to whichever pool does it cheapest, at any rates of exchange between the
        # pools' time: their weighted load cannot be less. The rates used are their overall speeds.
        rates = {pool: 1 / max(t[np.isfinite(t)].sum(), 1e-9) for pool, t in per_request.items()}
        work = np.min([rates[pool] * times for pool, times in per_request.items()], axis=0).sum()
        pools = self._pools.items()
        cpu = max((rates[pool] for pool, group in pools if group.on_cpu), default=0)
        others = (rates[pool] * len({*group.devices}) for pool, group in pools if not group.on_cpu)
        return float(work / (cpu * self._overheads.cores + sum(others)))

    def _occupies(self, group: DeviceGroup, setting: Setting) -> int:
        on_cores = group.on_cpu and self._goal == "throughput"
        return min(group.threads or setting.threads, self._overheads.cores) if on_cores else 1

    def _table(self, workers: _Workers, setting: Setting) -> Floats:
        """The seconds between their results, or for latency, of one run."""
        sharing = workers.devices * workers.copies if self._goal == "throughput" else 1
        return (self._tables[workers.group, setting] + self._predictor.around_a_run) / sharing

    def _finalists(self, setting: Setting) -> list[list[_Workers]]:
        start, places = _Tip((0,) * (max(self._pools) + 1), None, 0), len(self._costs.places.at)
        tips = math.prod(len(group.devices) + 1 for group in self._pools.values())
        sites = len({group.site for group in self._pools.values()})
        beam = _BEAM if tips * sites > _EXHAUSTIVE else None
        lines = search(start, partial(self._next_stages, setting), places, self._combine, beam)
        whole = [line for line in lines if len(line.stages) >= len(self._stages)]
        # This ranking ignores that workers compete for cores, so the simplest lines stay in too.
        ranked = [line.stages for line in sorted(whole, key=lambda line: line.cost)]
        fewest = min(ranked, key=lambda line: sum(each.devices for each in line), default=None)
        return [e for i, e in enumerate(ranked) if i < _FINALISTS or len(e) <= 2 or e is fewest]

    def _next_stages(self, setting: Setting, tip: _Tip) -> Iterator[tuple[_Workers, Floats, _Tip]]:
        """Each group with each number of replicas that it has left."""
        if tip.stage == len(self._stages):
            return
        used, stage = tip.used, self._stages[tip.stage]
        for pool, group in stage.groups.items():
            left = len(group.devices) - used[pool] if setting in group.speeds else 0
            if self._goal == "latency":
                left = min(left, stage.devices or 1)
            elif group.on_cpu and setting.threads > 1:
                taken = sum(used[i] for i, each in self._pools.items() if each.on_cpu)
                left = min(left, self._overheads.cores // setting.threads - taken)
            for count in range(stage.devices or 1, min(left, stage.devices or left) + 1):
                after = *used[:pool], used[pool] + count, *used[pool + 1 :]
                workers = _Workers(pool, group, count, stage.copies)
                table = self._table(workers, setting)
                if tip.site or group.site:
                    self._add_links(table, (tip.site, group.site), setting.batch)
                yield workers, table, _Tip(after, group.site, tip.stage + (not stage.divisible))

    def _add_links(self, table: Floats, ends: Ends, batch: int) -> None:
        """The way to a stage, and where it is the last, the way back. Decoding waits for both."""
        waits = self._goal == "latency" or self._costs.decoding
        cost, combine = (self._network.latency, TOTAL) if waits else (self._network.period, SLOWEST)
        sizes = self._costs.crossing * batch
        combine(table, cost(ends, sizes)[:, None], out=table)
        table[:, -1] = combine(table[:, -1], cost((ends[1], None), sizes)[-1])

    def _lay_out_all(self, lines: Iterable[tuple[list[_Workers], Setting]]) -> list[Layout]:
        return [layout for each in lines if (layout := self._lay_out(*each))]

    def _lay_out(self, line: list[_Workers], setting: Setting) -> Layout | None:
        tables = [self._table(workers, setting) for workers in line]
        sites, sizes = [each.group.site for each in line], self._costs.crossing * setting.batch
        cost = self._network.latency if self._goal == "latency" else self._network.period
        links = [cost(ends, sizes) for ends in pairwise(sites)]
        cuts = balance_linked(tables, links, self._costs.places, self._combine)
        if cuts is None:
            return None
        spare = {each.pool: iter(each.group.devices) for each in line}
        at, memory = self._costs.places.at, self._costs.memory(setting.batch)
        stages = [
            StageLayout(
                tuple(islice(spare[pool], count)) * copies,
                float(self._tables[group, setting][run]),
                group.speeds[setting].cores,
                range(*at[list(run)]),
                float(memory[run]),
                group.precision,
                tuple(dict.fromkeys(group.devices)) if count < len(group.devices) else (),
            )
            for (pool, group, count, copies), run in zip(line, pairwise(cuts.bounds), strict=True)
        ]
        if not any(each.group.on_cpu and not each.group.threads for each in line):
            setting = setting._replace(threads=1)
        crossing = sizes[cuts.bounds].tolist()
        return self._predictor.layout(stages, setting, crossing, self._costs.decoding)
