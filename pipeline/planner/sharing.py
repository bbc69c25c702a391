"""The stages that share nodes across measured cuts, and a line in which some of them are gone."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from stageline.common.errors import ConfigError
from stageline.pipeline.config.keys import StageConfig
from stageline.pipeline.planner.placing import Placed


def sharing(line: Sequence[StageConfig]) -> list[list[str]]:
    """The names of the stages that share nodes. A group ends at a named cut, or with the model."""
    groups: list[list[str]] = [[]]
    for stage in line:
        groups[-1] += [stage.name] * stage.is_cut
        groups += [[]] if stage.until or not stage.is_cut else []
    return [group for group in groups if len(group) > 1]


def without(line: Sequence[Placed], gone: Container[str]) -> list[Placed]:
    """The rest of its group takes over a stage's nodes, and the group's named ends."""
    left = {each.config.name: each for each in line}
    for group in sharing([each.config for each in line]):
        if not (staying := [name for name in group if name not in gone]):
            continue
        for key, end in ("inputs", 0), ("until", -1):
            successor, keys = left[staying[end]], {key: getattr(left[group[end]].config, key)}
            left[staying[end]] = replace(successor, config=successor.config.model_copy(update=keys))
        left = {name: each for name, each in left.items() if name in staying or name not in group}
    if needed := [name for name in left if name in gone]:
        raise ConfigError(f"no stage that is left has a measured cut with {needed[0]!r}")
    return list(left.values())


def slowed(line: Sequence[Placed], slowdowns: Mapping[str, float]) -> list[Placed]:
    return [replace(each, slowdown=slowdowns.get(each.config.name, 1)) for each in line]
