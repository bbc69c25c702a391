"""A layout of one model or function, and the speed that the cost model predicts for it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.plan import CPU, Device
from stageline.pipeline.partition.network import Ends, Network

Goal = Literal["throughput", "latency"]
Loads = Mapping[object, float]  # a request's seconds on each thing that stages have to share

_FRONT, _CORES = "front", "cores"  # the other such things are devices and links


class Setting(NamedTuple):
    """What all the stages of a layout have in common."""

    threads: int  # of each CPU worker for which that is open
    batch: int  # requests in one run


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
    seconds: float = field(compare=False)  # of one run
    cores: float = field(compare=False)  # that a run keeps busy
    nodes: range = range(0)
    memory: float = 0  # that each replica needs
    precision: Precision = "fp32"
    alike: tuple[Device, ...] = field(default=(), compare=False)  # its own, and others as good

    def shifted(self, steps: int) -> "StageLayout":
        """On devices that come so much later among the alike."""
        later = {e: self.alike[(i + steps) % len(self.alike)] for i, e in enumerate(self.alike)}
        return replace(self, devices=tuple(later.get(each, each) for each in self.devices))


@dataclass(frozen=True)
class Layout:
    """One way to run a row of nodes or a function, and its speed with the devices to itself."""

    stages: tuple[StageLayout, ...]
    setting: Setting
    seconds: float = field(compare=False)  # between results, or of one request for latency
    hops: tuple[Ends, ...]  # a request's way from machine to machine
    loads: Loads = field(compare=False)

    @property
    def workers(self) -> int:
        return sum(len(stage.devices) for stage in self.stages)

    @cached_property
    def memory(self) -> Counter[Device]:
        needs = Counter[Device]()
        for stage in self.stages:
            for device in stage.devices:
                needs[device] += round(stage.memory)
        return needs


class Predictor(NamedTuple):
    """The machines that layouts run on, and what they are to be best at."""

    overheads: Overheads
    network: Network
    goal: Goal

    @property
    def around_a_run(self) -> float:
        return self.overheads.worker if self.goal == "throughput" else self.overheads.hop

    def layout(
        self,
        stages: Sequence[StageLayout],
        setting: Setting,
        sizes: Sequence[float],
        decoding: bool = False,
    ) -> Layout:
        """`sizes` are the bytes under way before each stage of the line, and after the last."""
        sites = [stage.devices[0].site for stage in stages]
        # Tokens go straight from the last stage to the first, if all stages are on hosts.
        way = [*sites, sites[0]] if decoding and all(sites) else [None, *sites, None]
        hops = tuple(pairwise(way))
        traffic = [*zip(hops, sizes[-len(hops) :], strict=True)]
        loads = {key: load / setting.batch for key, load in self._loads(stages, traffic).items()}
        runs = [stage.seconds + self.around_a_run for stage in stages]
        seconds = sum(runs) + sum(self.network.latency(*each) for each in traffic)
        if self.goal == "throughput":
            workers = [len(stage.devices) for stage in stages]
            # Each worker has one group of sequences, which takes a step only after its last one.
            steps = seconds / sum(workers) if decoding else 0
            slowest = max(run / count for run, count in zip(runs, workers, strict=True))
            seconds = max(steps / setting.batch, slowest / setting.batch, self.period([loads]))
        return Layout(tuple(stages), setting, seconds, hops, loads)

    def shifts(self, layout: Layout) -> Iterator[Layout]:
        """The layout, and the same on other devices that are alike, which may have less to do."""
        yield layout
        others = {key: load for key, load in layout.loads.items() if not isinstance(key, Device)}
        for steps in range(1, max(len(stage.alike) for stage in layout.stages)):
            stages = tuple(stage.shifted(steps) for stage in layout.stages)
            loads = {key: load / layout.setting.batch for key, load in self._on_devices(stages)}
            yield replace(layout, stages=stages, loads=others | loads)

    def period(self, loads: Iterable[Loads]) -> float:
        """The seconds between results that the busiest of the shared things allows."""
        request = self.overheads.request
        total = defaultdict[object, float](float, {_FRONT: request})
        total[_CORES] = request / self.overheads.cores
        for own in loads:
            for key, load in own.items():
                total[key] += load
        return max(total.values())

    def _loads(self, stages: Sequence[StageLayout], traffic: Iterable[tuple[Ends, float]]) -> Loads:
        """Of one batch. The front's port is taken to be as fast as its best link."""
        front = self.overheads.run * len(stages)
        loads = defaultdict[object, float](float, {_FRONT: front})
        loads[_CORES] = front / self.overheads.cores
        for stage in stages:
            busy = (stage.seconds + self.around_a_run) * stage.cores
            loads[_CORES] += busy / self.overheads.cores
        loads.update(self._on_devices(stages))
        links = self.network.links
        fastest = min((links[leg].seconds_per_byte for leg in links if None in leg), default=0)
        for ends, size in traffic:
            for leg in self.network.route(ends):
                loads[leg] += size * links[leg].seconds_per_byte
                if None in leg:
                    loads["port", leg.index(None)] += size * fastest
        return loads

    def _on_devices(self, stages: Sequence[StageLayout]) -> Iterable[tuple[object, float]]:
        loads = defaultdict[object, float](float)
        for stage in stages:
            for device in (each for each in stage.devices if each != CPU):
                loads[device] += (stage.seconds + self.around_a_run) / len(stage.devices)
        return loads.items()
