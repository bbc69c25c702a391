"""Ranks layouts: cuts, the order of devices, replicas, threads and batch size together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import numpy as np

from stageline.pipeline.core.plan import CPU, Device, Site
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.network import Ends, Network
from stageline.pipeline.partition.places import Floats
from stageline.pipeline.partition.search import SLOWEST, TOTAL, balance_linked, search

Goal = Literal["throughput", "latency"]

_FINALISTS = 12  # for each thread count and batch size
_EXHAUSTIVE, _BEAM = 512, 16  # with more tips that a line can have, the search has a beam


class Setting(NamedTuple):
    """What all the stages of a layout have in common."""

    threads: int  # of each CPU worker
    batch: int  # requests in one run


@dataclass(frozen=True, eq=False)
class DeviceGroup:
    """Workers that are interchangeable: one on each of `devices`, which may repeat."""

    devices: tuple[Device, ...]
    memory: float  # for each
    speeds: Mapping[Setting, Speed]

    @property
    def on_cpu(self) -> bool:
        """Whether they use this machine's cores. Another machine's CPU counts like a GPU."""
        return self.devices[0] == CPU

    @property
    def site(self) -> Site | None:
        return self.devices[0].site


class Overheads(NamedTuple):
    """The machine's cores, and what Stageline itself takes there, in seconds."""

    cores: int
    request: float  # CPU time in the front process for each request,
    run: float  # and for each run of a stage
    worker: float  # CPU time in a worker around each run
    hop: float  # what each stage adds to the latency


@dataclass(frozen=True)
class StageLayout:
    """One stage of a layout."""

    devices: tuple[Device, ...]  # one for each replica
    nodes: range
    memory: float  # that each replica needs


@dataclass(frozen=True)
class Layout:
    """One way to run a model on the devices, and its predicted speed."""

    stages: tuple[StageLayout, ...]
    setting: Setting
    seconds: float  # between results for throughput, or of one request for latency
    hops: tuple[Ends, ...]  # a request's way from machine to machine

    @property
    def memory(self) -> float:
        return sum(stage.memory * len(stage.devices) for stage in self.stages)

    @property
    def is_plain(self) -> bool:
        return len(self.stages) == 1 and self.setting.batch == 1


Workers = tuple[DeviceGroup, int]  # of one stage: their kind, and the number of replicas


class _Tip(NamedTuple):
    """All that decides how a line of stages can go on."""

    used: tuple[int, ...]  # the workers of each group
    site: Site | None  # of its last stage


class LayoutSearch:
    """The layouts that some groups of workers allow, as the cost model predicts them."""

    def __init__(
        self,
        costs: Costs,
        groups: Sequence[DeviceGroup],
        overheads: Overheads,
        network: Network,
        goal: Goal,
    ) -> None:
        self._network = network
        self._costs, self._groups, self._overheads, self._goal = costs, groups, overheads, goal
        self._combine = SLOWEST if goal == "throughput" else TOTAL
        self._tables = {
            (group, setting): self._table(group, setting)
            for group in groups
            for setting in group.speeds
        }

    def best_first(self) -> list[Layout]:
        settings = sorted({setting for _, setting in self._tables})
        lines = ((line, each) for each in settings for line in self._finalists(each))
        layouts = {(each.stages, each.setting): each for each in self._lay_out_all(lines)}
        return sorted(layouts.values(), key=lambda layout: layout.seconds)

    def plain(self) -> list[Layout]:
        """What one would try without cutting: one worker with all threads, and whole replicas."""
        lines = []
        for group in self._groups:
            for count in {1, len(group.devices) if self._goal == "throughput" else 1}:
                threads = max(1, self._overheads.cores // count) if group.on_cpu else None
                fitting = [each for each in group.speeds if each.batch == 1]
                setting = next((each for each in fitting if each.threads == threads), fitting[0])
                lines.append(([(group, count)], setting))
        return self._lay_out_all(lines)

    def lower_bound(self) -> float:
        """The seconds that no layout beats at the measured speeds: cuts and queues cost nothing."""
        per_request = {
            group: np.min(
                [
                    np.array(speed.seconds) / setting.batch * self._occupies(group, setting)
                    for setting, speed in group.speeds.items()
                ],
                axis=0,
            )
            for group in self._groups
        }
        if self._goal == "latency":
            return float(np.min(list(per_request.values()), axis=0).sum())
        # Charge each node to whichever group does it cheapest, at any rates of exchange between the
        # groups' time: their weighted load cannot be less. The rates used are their overall speeds.
        rates = {f: 1 / max(t[np.isfinite(t)].sum(), 1e-9) for f, t in per_request.items()}
        work = np.min([rates[group] * times for group, times in per_request.items()], axis=0).sum()
        units = {
            f: self._overheads.cores if f.on_cpu else len(set(f.devices)) for f in self._groups
        }
        cpu = max((rates[f] for f in self._groups if f.on_cpu), default=0) * self._overheads.cores
        return float(work / (cpu + sum(rates[f] * units[f] for f in self._groups if not f.on_cpu)))

    def _occupies(self, group: DeviceGroup, setting: Setting) -> int:
        return setting.threads if group.on_cpu and self._goal == "throughput" else 1

    def _table(self, group: DeviceGroup, setting: Setting) -> Floats:
        overhead = self._overheads.worker if self._goal == "throughput" else self._overheads.hop
        return self._costs.seconds(group.speeds[setting], setting.batch, group.memory) + overhead

    def _finalists(self, setting: Setting) -> list[list[Workers]]:
        start, places = _Tip((0,) * len(self._groups), None), len(self._costs.places.at)
        tips = math.prod(len(group.devices) + 1 for group in self._groups)
        beam = _BEAM if tips * len({group.site for group in self._groups}) > _EXHAUSTIVE else None
        lines = search(start, partial(self._next_stages, setting), places, self._combine, beam)
        # This ranking ignores that workers compete for cores, so the shortest lines stay in too.
        ranked = [line.stages for line in sorted(lines, key=lambda line: line.cost)]
        return [line for i, line in enumerate(ranked) if i < _FINALISTS or len(line) <= 2]

    def _next_stages(self, setting: Setting, tip: _Tip) -> Iterator[tuple[Workers, Floats, _Tip]]:
        """Each group with each number of replicas that it has left."""
        used = tip.used
        for i, group in enumerate(self._groups):
            left = len(group.devices) - used[i] if setting in group.speeds else 0
            if self._goal == "latency":
                left = min(left, 1)
            elif group.on_cpu and setting.threads > 1:
                taken = sum(n for each, n in zip(self._groups, used, strict=True) if each.on_cpu)
                left = min(left, self._overheads.cores // setting.threads - taken)
            for replicas in range(1, left + 1):
                after = *used[:i], used[i] + replicas, *used[i + 1 :]
                table = self._tables[group, setting] / replicas
                if tip.site or group.site:
                    self._add_links(table, (tip.site, group.site), setting.batch)
                yield (group, replicas), table, _Tip(after, group.site)

    def _add_links(self, table: Floats, ends: Ends, batch: int) -> None:
        """The way to a stage, and where it is the last, the way back. Decoding waits for both."""
        waits = self._goal == "latency" or self._costs.decoding
        cost, combine = (self._network.latency, TOTAL) if waits else (self._network.period, SLOWEST)
        sizes = self._costs.crossing * batch
        combine(table, cost(ends, sizes)[:, None], out=table)
        table[:, -1] = combine(table[:, -1], cost((ends[1], None), sizes)[-1])

    def _lay_out_all(self, lines: Iterable[tuple[list[Workers], Setting]]) -> list[Layout]:
        return [layout for each in lines if (layout := self._lay_out(*each))]

    def _lay_out(self, line: list[Workers], setting: Setting) -> Layout | None:
        tables = [self._tables[group, setting] / replicas for group, replicas in line]
        sites, sizes = [group.site for group, _ in line], self._costs.crossing * setting.batch
        cost = self._network.latency if self._goal == "latency" else self._network.period
        links = [cost(ends, sizes) for ends in pairwise(sites)]
        cuts = balance_linked(tables, links, self._costs.places, self._combine)
        if cuts is None:
            return None
        spare = {group: iter(group.devices) for group, _ in line}
        at, memory = self._costs.places.at, self._costs.memory(setting.batch)
        stages, seconds = [], []
        for (group, replicas), run in zip(line, pairwise(cuts.bounds), strict=True):
            devices = tuple(islice(spare[group], replicas))
            stages.append(StageLayout(devices, range(*at[list(run)]), float(memory[run])))
            seconds.append(float(self._tables[group, setting][run]))
        # Tokens go straight from the last stage to the first, if all stages are on hosts.
        way = [*sites, sites[0]] if self._costs.decoding and all(sites) else [None, *sites, None]
        hops = tuple(pairwise(way))
        traffic = [*zip(hops, sizes[cuts.bounds[-len(hops) :]].tolist(), strict=True)]
        predicted = sum(seconds) + sum(self._network.latency(*each) for each in traffic)
        if self._goal == "throughput":
            # Each worker has one group of sequences, which takes a step only after its last one.
            steps = predicted / sum(replicas for _, replicas in line) if self._costs.decoding else 0
            busiest = self._period(line, stages, seconds, setting), self._link_period(traffic)
            predicted = max(steps, *busiest) / setting.batch
        if not any(group.on_cpu for group, _ in line):
            setting = setting._replace(threads=1)
        return Layout(tuple(stages), setting, predicted, hops)

    def _link_period(self, traffic: Iterable[tuple[Ends, float]]) -> float:
        """The time of the busiest link, or of the front's port, taken to be as its best link."""
        links, loads = self._network.links, defaultdict[object, float](float)
        fastest = min((links[leg].seconds_per_byte for leg in links if None in leg), default=0)
        for ends, size in traffic:
            for leg in self._network.route(ends):
                loads[leg] += size * links[leg].seconds_per_byte
                if None in leg:
                    loads["port", leg.index(None)] += size * fastest
        return max(loads.values(), default=0)

    def _period(
        self, line: list[Workers], stages: list[StageLayout], seconds: list[float], setting: Setting
    ) -> float:
        """The time for one batch of whatever is busiest: a stage, a GPU, the front or the cores."""
        front = self._overheads.request * setting.batch + self._overheads.run * len(line)
        loads = defaultdict[object, float](float)
        cores = front
        for (group, replicas), stage, time in zip(line, stages, seconds, strict=True):
            cores += time * group.speeds[setting].cores
            for replica, device in enumerate(stage.devices):
                loads[(stage, replica) if group.on_cpu else device] += time / replicas
        return max(front, cores / self._overheads.cores, *loads.values())
