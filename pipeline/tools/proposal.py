"""A layout of a whole pipeline, and the configuration that gives it."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from stageline.pipeline.config.keys import Config, StageConfig, stages_of
from stageline.pipeline.core.plan import CPU, Host
from stageline.pipeline.graph.graph import all_reads, name_of, writes
from stageline.pipeline.partition.branches import Row
from stageline.pipeline.partition.kept import held_by
from stageline.pipeline.partition.prediction import Layout, Setting, StageLayout
from stageline.pipeline.tools.pieces import Piece
from stageline.pipeline.tools.subject import Unit
from stageline.pipeline.tools.workload import Requests, Workload

Keys = dict[str, Any]

_LIGHT = 0.2  # of the slowest stage's time


class ProposedStage(NamedTuple):
    """One stage of a proposal."""

    written: StageConfig  # the stage that it is, or is cut from
    unit: Unit
    nodes: Row
    layout: StageLayout
    setting: Setting

    @property
    def period(self) -> float:
        """The seconds between its results."""
        return max(self.layout.seconds, 1e-9) / self.setting.batch / len(self.layout.devices)

    @property
    def cache(self) -> float:
        return held_by(self.unit.cache, set(self.nodes)) * len(self.layout.devices)

    def gathers(self, period: float) -> int:
        """The requests in its batches, if one comes each `period`."""
        if self.written.batching and self.written.batching.max_wait:
            return self.setting.batch
        return math.ceil(self.setting.batch * (self.period / period))


@dataclass(frozen=True)
class Proposal:
    """A layout for each piece of a pipeline."""

    config: Config = field(compare=False, repr=False)  # as written
    pieces: tuple[Piece, ...]
    sources: tuple[frozenset[int], ...]  # for each piece, those that it waits for
    layouts: tuple[Layout, ...]
    seconds: float = field(compare=False)  # as predicted

    @cached_property
    def stages(self) -> list[ProposedStage]:
        return [
            ProposedStage(
                piece.stages[min(i, len(piece.stages) - 1)].config,
                piece.unit,
                piece.row[stage.nodes.start : stage.nodes.stop],
                stage,
                layout.setting,
            )
            for piece, layout in zip(self.pieces, self.layouts, strict=True)
            for i, stage in enumerate(layout.stages)
        ]

    @property
    def is_split(self) -> bool:
        return len(self.stages) > len(self.config.line)

    @property
    def adds_batching(self) -> bool:
        return any(map(self._added_batching, self.stages))

    @property
    def memory(self) -> float:
        return sum(layout.memory.total() for layout in self.layouts)

    @property
    def complexity(self) -> tuple[int, int, int]:
        batch = max(layout.setting.batch for layout in self.layouts)
        return len(self.stages), batch, sum(layout.workers for layout in self.layouts)

    def filling(self, load: Workload) -> Workload:
        """Enough of `load` to keep it busy. Each request for a light stage would only queue."""
        if not isinstance(load, Requests):
            return load
        period = max(stage.period for stage in self.stages)
        heavy = [stage for stage in self.stages if stage.period >= _LIGHT * period]
        batch = max(stage.gathers(period) for stage in self.stages)
        return replace(load, batch=batch, workers=sum(len(s.layout.devices) for s in heavy))

    def keys(self) -> Keys:
        """All that is written, and what has been chosen where nothing is."""
        given, stages = self.config.given, self.stages
        keys = {"stages" if key == "devices" else key: value for key, value in given.items()}
        for site in (stage.layout.devices[0].site for stage in stages):
            if isinstance(site, Host) and not self.config.workers:
                files = {"token_file": site.token_file, "ca": site.ca}
                keys["workers"] = {key: path for key, path in files.items() if path}
        is_alone = len(self.config.groups) == 1  # then the front process joins the requests
        if is_alone and (batching := self._added_batching(stages[0])):
            keys["batching"] = batching
        keys["stages"] = self._written()
        for own, stage, following in zip(keys["stages"], stages, [*stages[1:], None], strict=True):
            chosen = _placing(stage)
            if following and following.unit is stage.unit and not self.config.rebalance:
                chosen["until"] = _ends(stage.nodes)
            if not is_alone and (batching := self._added_batching(stage)):
                chosen["batching"] = batching
            own |= {key: value for key, value in chosen.items() if key not in own}
        return keys

    def _written(self) -> list[Keys]:
        """One stage that is cut into several leaves its name and its inputs to the first.

        Names that follow from places are then written out, since `inputs` and `outputs` use them.
        """
        names = [stage.name for stage in self.config.line]
        given = dict(zip(names, stages_of(self.config.given), strict=True))
        entries, seen = [], Counter[str]()
        for name in (stage.written.name for stage in self.stages):
            own = {key: value for key, value in given[name].items() if value is not None}
            if self.is_split and (len(given) > 1 or "name" in own):
                own = {"name": name} | own
            if seen[name]:
                own.pop("inputs", None)
                if "name" in own:
                    stem = name + "_" * name[-1].isdigit()
                    own["name"] = next(f"{stem}{n}" for n in count(2) if f"{stem}{n}" not in names)
                    names.append(own["name"])
            seen[name] += 1
            entries.append(own)
        return entries

    def _added_batching(self, stage: ProposedStage) -> Keys | None:
        written = self.config.batching or any(each.config.batching for each in stage.unit.stages)
        if written or stage.setting.batch == 1:
            return None
        return {"max_size": stage.setting.batch * stage.unit.rows}


def _placing(stage: ProposedStage) -> Keys:
    first, devices = stage.layout.devices[0], [*map(str, stage.layout.devices)]
    keys: Keys = {}
    if len(set(devices)) > 1 or isinstance(stage.written.replicas, list):
        keys["replicas"] = devices
    else:
        keys |= {"device": devices[0]} if stage.unit.model else {}
        keys |= {"replicas": len(devices)} if len(devices) > 1 else {}
    if stage.layout.precision != "fp32":
        keys["precision"] = stage.layout.precision
    if first.site:
        keys["host"] = first.site.address
    elif CPU in stage.layout.devices and stage.unit.model and not stage.written.cores:
        keys["threads"] = stage.setting.threads
    return keys


def _ends(nodes: Row) -> str | list[str]:
    """The `until` that takes these nodes, after the stages before them."""
    read = set(all_reads(nodes))
    ends = [name_of(writes(node)[0]) for node in nodes if read.isdisjoint(writes(node))]
    return ends[0] if len(ends) == 1 else ends
