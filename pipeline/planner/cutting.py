"""Cuts a model for a given line of stages, within each one's memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import ByteSize

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import CPU, Part
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.model import Model
from stageline.pipeline.graph.split import cut_out, save_part
from stageline.pipeline.partition.assign import Cut, assign
from stageline.pipeline.partition.costs import Costs, Speed
from stageline.pipeline.partition.kept import Kept, held_by
from stageline.pipeline.partition.places import Floats, Places, kept_spans
from stageline.pipeline.partition.search import balance, balance_linked
from stageline.pipeline.planner.network import remembered_network
from stageline.pipeline.planner.placing import Placed
from stageline.pipeline.planner.profiler import NodeProfiler
from stageline.pipeline.probe.process import ProbeProcess

_SMALLER_CACHE = "lower `max_context` or `max_sequences` under `generate`"


def cut_model(
    model: Model,
    stages: Sequence[Placed],
    sample: Callable[[], Mapping[str, Array]],
    kept: Sequence[Kept],
    folder: Path,
) -> list[Part]:
    """Write the parts into `folder`, which this creates. `sample` is called only to measure."""
    cuts = [Cut(stage.config.name, stage.config.until) for stage in stages]
    seconds: dict[int, float] = {}  # by position
    with ProbeProcess() as probe:
        memory = min(stage.memory for stage in stages)
        profiler = cache(lambda: NodeProfiler(probe, model, sample(), memory))
        share = partial(_share, model, stages, profiler, kept, seconds)
        rows = assign(model.graph, cuts, model.specs, share, kept)
    for stage, row in zip(stages, rows, strict=True):
        _check_fits(stage, sum(model.graph.weights_of(row).values()), held_by(kept, set(row)))
    folder.mkdir()
    parts = (
        save_part(model.graph, cut_out(model.graph, row, model.specs), folder / f"{i}.onnx")
        for i, row in enumerate(rows)
    )
    return [replace(part, seconds=seconds.get(i, 0.0)) for i, part in enumerate(parts)]


def show_bytes(size: float) -> str:
    return ByteSize(round(size)).human_readable()


def least_memory(costs: Costs, tables: Sequence[Floats]) -> str | None:
    """The `memory` with which stages that have these tables of seconds could all be cut."""
    memory = costs.memory()
    needs = [np.where(np.isfinite(table), memory, np.inf) for table in tables]
    best = balance(needs, costs.places)
    return show_bytes(best.cost * 1.05) if best else None  # with a margin, as it is rounded


def _check_fits(stage: Placed, weights: float, held: float) -> None:
    if weights + held <= stage.memory:
        return
    needs, remedy = f"{show_bytes(weights)} of weights", "raise `memory`, or give it fewer nodes"
    if held:
        needs += f" and up to {show_bytes(held)} of cache"
        remedy = f"{_SMALLER_CACHE}, {remedy}"
    raise ConfigError(
        f"stage {stage.config.name!r} has {needs}, but only {show_bytes(stage.memory)} of memory; "
        + remedy
    )


def _share(
    model: Model,
    line: Sequence[Placed],
    profiler: Callable[[], NodeProfiler],
    kept: Sequence[Kept],
    seconds: dict[int, float],
    row: Sequence[ir.Node],
    positions: range,
) -> list[Sequence[ir.Node]]:
    """It adds to `seconds` what each of the stages is measured to take."""
    stages = [line[i] for i in positions]
    which = f"the {len(stages)} stages up to {stages[-1].config.name!r}"
    caches = [each for each in kept if each.is_cache]
    if (most := len(Places.find(model.graph, row, model.specs, caches).at) - 1) < len(stages):
        raise ConfigError(
            f"{which} have only {len(row)} node(s) to share, which can be cut into {most} at "
            "most; use fewer stages"
        )
    if absence := next((stage.absence for stage in stages if stage.absence), ""):
        raise ConfigError(f"{absence}. Without it {which} cannot be measured; give them `until`")
    speeds = [list(map(profiler().speed, stage.replicas, stage.devices)) for stage in stages]
    every_speed = [speed for replicas in speeds for speed in replicas]
    # Sizes take a pass of their own, and decide nothing where tensors neither move nor are limited.
    moving = any(each.device != CPU for stage in stages for each in stage.replicas)
    sizes = profiler().sizes() if moving or any(stage.config.memory for stage in stages) else {}
    hops = [*pairwise(stage.replicas[0].device.site for stage in stages)]
    network = remembered_network(hops)
    for staying in _fewer_and_fewer(row, kept):
        costs = Costs(model.graph, row, model.specs, sizes, every_speed, staying)
        tables = [_together(costs, own, s.memory) for own, s in zip(speeds, stages, strict=True)]
        links = [network.period(ends, costs.crossing) for ends in hops]
        slowed = [table * stage.slowdown for table, stage in zip(tables, stages, strict=True)]
        if best := balance_linked(slowed, links, costs.places):
            spans = zip(positions, tables, pairwise(best.bounds), strict=True)
            seconds |= {position: float(table[span]) for position, table, span in spans}
            return [row[start:end] for start, end in pairwise(costs.places.at[best.bounds])]
    if enough := least_memory(costs, [_together(costs, own, math.inf) for own in speeds]):
        raise ConfigError(
            f"no cuts fit the memory of {which}; {f'{_SMALLER_CACHE}, ' if caches else ''}"
            f"give each `memory: {enough}`, or add stages"
        )
    refusal = next((speed.refusal for speed in every_speed if speed.refusal), "too few places")
    raise ConfigError(
        f"no cuts give {which} only nodes that their devices can run; `stageline plan` finds "
        f"an order of devices that works ({refusal})"
    )


def _fewer_and_fewer(row: Sequence[ir.Node], kept: Sequence[Kept]) -> Iterator[Sequence[Kept]]:
    """What is to stay in one stage: all, and then without the state that spans the most nodes."""
    spans = {value: last - first for value, (first, last) in kept_spans(row, kept).items()}
    for limit in sorted({0, *(spans.get(e.input, 0) for e in kept if not e.is_cache)})[::-1]:
        yield [each for each in kept if each.is_cache or spans.get(each.input, math.inf) <= limit]


def _together(costs: Costs, replicas: Sequence[Speed], memory: float) -> Floats:
    """The seconds between results of a stage whose replicas share the work."""
    tables = np.array([costs.seconds(speed, memory=memory) for speed in replicas]) + 1e-9
    with np.errstate(divide="ignore"):
        return np.where(np.isfinite(tables).all(axis=0), 1 / (1 / tables).sum(axis=0), np.inf)
