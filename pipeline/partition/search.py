"""Searches cuts, the order of devices, replicas, threads and batch size together.

For each thread count and batch size, a line of stages is grown one stage at a time. Of the lines
that have used the same workers in as many stages, only the best way to each place is kept. That
makes the search polynomial in the number of workers, where trying every order is not.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, product
from typing import Literal, NamedTuple

import numpy as np

from stageline.pipeline.core.plan import CPU, Device
from stageline.pipeline.partition.balance import SLOWEST, TOTAL, at_the_start, balance, extend
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.places import Floats

Goal = Literal["throughput", "latency"]

_FINALISTS = 12  # for each thread count and batch size


class Setting(NamedTuple):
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
        """This machine's. Another's is a device like a GPU."""
        return self.devices[0] == CPU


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
    seats: tuple[StageLayout, ...]
    setting: Setting
    seconds: float  # between results for throughput, or of one request for latency

    @property
    def memory(self) -> float:
        return sum(seat.memory * len(seat.devices) for seat in self.seats)

    @property
    def is_plain(self) -> bool:
        return len(self.seats) == 1 and self.setting.batch == 1


Line = tuple[
    tuple[DeviceGroup, int], ...
]  # each stage's kind of worker, and its number of replicas


class Search:
    def __init__(
        self, costs: Costs, fleets: Sequence[DeviceGroup], host: Overheads, goal: Goal
    ) -> None:
        self._costs, self._fleets, self._host, self._goal = costs, fleets, host, goal
        self._combine = SLOWEST if goal == "throughput" else TOTAL
        self._tables = {
            (fleet, setting): self._table(fleet, setting)
            for fleet in fleets
            for setting in fleet.speeds
        }
        self._settings = sorted({setting for _, setting in self._tables})

    def best_first(self) -> list[Layout]:
        lines = ((line, each) for each in self._settings for line in self._finalists(each))
        layouts = {(each.seats, each.setting): each for each in self._lay_out_all(lines)}
        return sorted(layouts.values(), key=lambda layout: layout.seconds)

    def plain(self) -> list[Layout]:
        """What one would try without cutting: one worker with all threads, and whole replicas."""
        lines = []
        for fleet in self._fleets:
            for count in {1, len(fleet.devices) if self._goal == "throughput" else 1}:
                threads = max(1, self._host.cores // count) if fleet.on_cpu else None
                fitting = [each for each in fleet.speeds if each.batch == 1]
                setting = next((each for each in fitting if each.threads == threads), fitting[0])
                lines.append((((fleet, count),), setting))
        return self._lay_out_all(iter(lines))

    def lower_bound(self) -> float:
        """The seconds that no layout beats at the measured speeds: cuts and queues cost nothing."""
        per_request = {
            fleet: np.min(
                [
                    np.array(speed.seconds) / setting.batch * self._occupies(fleet, setting)
                    for setting, speed in fleet.speeds.items()
                ],
                axis=0,
            )
            for fleet in self._fleets
        }
        if self._goal == "latency":
            return float(np.min(list(per_request.values()), axis=0).sum())
        # Charge each node to whichever fleet does it cheapest, at any rates of exchange between the
        # fleets' time: their weighted load cannot be less. The rates used are their overall speeds.
        rates = {f: 1 / max(t[np.isfinite(t)].sum(), 1e-9) for f, t in per_request.items()}
        work = np.min([rates[fleet] * times for fleet, times in per_request.items()], axis=0).sum()
        units = {f: self._host.cores if f.on_cpu else len(set(f.devices)) for f in self._fleets}
        cpu = max((rates[f] for f in self._fleets if f.on_cpu), default=0) * self._host.cores
        return float(work / (cpu + sum(rates[f] * units[f] for f in self._fleets if not f.on_cpu)))

    def _occupies(self, fleet: DeviceGroup, setting: Setting) -> int:
        return setting.threads if fleet.on_cpu and self._goal == "throughput" else 1

    def _table(self, fleet: DeviceGroup, setting: Setting) -> Floats:
        overhead = self._host.worker if self._goal == "throughput" else self._host.hop
        seconds = self._costs.seconds(fleet.speeds[setting], setting.batch) + overhead
        return np.where(self._costs.memory(setting.batch) <= fleet.memory, seconds, np.inf)

    def _finalists(self, setting: Setting) -> list[Line]:
        fleets = [fleet for fleet in self._fleets if setting in fleet.speeds]
        counts = [len(fleet.devices) for fleet in fleets]
        places = len(self._costs.places.at)
        # By workers used and number of stages: the least cost to each place, and the line to it.
        start: tuple[Floats, list[Line]] = at_the_start(places), [()] * places
        states = {(0,) * len(fleets): {0: start}}
        finished: list[tuple[float, Line]] = []
        for used in product(*(range(count + 1) for count in counts)):
            for stages, (reach, lines) in states.pop(used, {}).items():
                if np.isfinite(reach[-1]):
                    finished.append((reach[-1], lines[-1]))
                for i, replicas in self._next_stages(fleets, used, setting):
                    table = self._tables[fleets[i], setting] / replicas
                    costs, starts = extend(reach, table, self._combine)
                    after = (*used[:i], used[i] + replicas, *used[i + 1 :])
                    empty: tuple[Floats, list[Line]] = np.full(places, np.inf), [()] * places
                    best, kept = states.setdefault(after, {}).setdefault(stages + 1, empty)
                    for place in np.flatnonzero(costs < best):
                        kept[place] = (*lines[starts[place]], (fleets[i], replicas))
                    np.minimum(best, costs, out=best)
        # This ranking ignores that workers compete for cores, so the shortest lines stay in too.
        finished.sort(key=lambda each: each[0])
        return [line for i, (_, line) in enumerate(finished) if i < _FINALISTS or len(line) <= 2]

    def _next_stages(
        self, fleets: Sequence[DeviceGroup], used: Sequence[int], setting: Setting
    ) -> Iterator[tuple[int, int]]:
        """Each fleet's position, with each number of replicas that it can still supply."""
        for i, fleet in enumerate(fleets):
            left = len(fleet.devices) - used[i]
            if self._goal == "latency":
                left = min(left, 1)
            elif fleet.on_cpu and setting.threads > 1:
                taken = sum(count for each, count in zip(fleets, used, strict=True) if each.on_cpu)
                left = min(left, self._host.cores // setting.threads - taken)
            yield from ((i, replicas) for replicas in range(1, left + 1))

    def _lay_out_all(self, lines: Iterator[tuple[Line, Setting]]) -> list[Layout]:
        return [layout for each in lines if (layout := self._lay_out(*each))]

    def _lay_out(self, line: Line, setting: Setting) -> Layout | None:
        tables = [self._tables[fleet, setting] / replicas for fleet, replicas in line]
        cuts = balance(tables, self._costs.places, self._combine)
        if cuts is None:
            return None
        spare = {fleet: iter(fleet.devices) for fleet, _ in line}
        at, memory = self._costs.places.at, self._costs.memory(setting.batch)
        seats, seconds = [], []
        for (fleet, replicas), run in zip(line, pairwise(cuts.bounds), strict=True):
            devices = tuple(islice(spare[fleet], replicas))
            seats.append(StageLayout(devices, range(*at[list(run)]), float(memory[run])))
            seconds.append(float(self._tables[fleet, setting][run]))
        predicted = sum(seconds)
        if self._goal == "throughput":
            predicted = self._period(line, seats, seconds, setting) / setting.batch
        if not any(fleet.on_cpu for fleet, _ in line):
            setting = setting._replace(threads=1)
        return Layout(tuple(seats), setting, predicted)

    def _period(
        self, line: Line, seats: Sequence[StageLayout], seconds: Sequence[float], setting: Setting
    ) -> float:
        """The time for one batch of whatever is busiest: a stage, a GPU, the front or the cores."""
        front = self._host.request * setting.batch + self._host.run * len(line)
        loads = defaultdict[object, float](float)
        cores = front
        for (fleet, replicas), seat, time in zip(line, seats, seconds, strict=True):
            cores += time * fleet.speeds[setting].cores
            for replica, device in enumerate(seat.devices):
                loads[(seat, replica) if fleet.on_cpu else device] += time / replicas
        return max(front, cores / self._host.cores, *loads.values())
