"""The outputs that a request asks for, and the stages and inputs that it can do without."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from stageline.common.errors import InputError, suggest
from stageline.common.stream import Wanted
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.core.topology import Topology


class Selection(NamedTuple):
    """Some of a Plan's outputs."""

    names: tuple[str, ...]
    numbers: tuple[int, ...]  # among all its outputs
    results: tuple[int, ...]  # the tensor behind each
    skipped: int = 0  # stages, as bits
    unused: frozenset[str] = frozenset()  # inputs


def selector(plan: Plan) -> Callable[[Wanted], Selection]:
    """It raises InputError. With no choice made every stage runs, as one may have side effects."""
    topology, names = Topology.of(plan), tuple(spec.name for spec in plan.outputs)

    @lru_cache(256)
    def select(wanted: Wanted) -> Selection:
        if wanted is None:
            return Selection(names, tuple(range(len(names))), plan.results)
        _check(wanted, [spec.name for spec in plan.returned])
        numbers = tuple(map(names.index, wanted))
        results = tuple(plan.results[each] for each in numbers)
        needed = topology.needed_for(results)
        read = set(results).union(*(plan.stages[each].reads for each in needed))
        skipped = sum(1 << each for each in range(len(plan.stages)) if each not in needed)
        unused = frozenset(spec.name for i, spec in enumerate(plan.inputs) if i not in read)
        return Selection(wanted, numbers, results, skipped, unused)

    return select


def _check(wanted: tuple[str, ...], known: list[str]) -> None:
    for i, name in enumerate(wanted):
        if name not in known:
            raise InputError(
                f"the pipeline has no output {name!r:.100}; {suggest(name[:100], known)}"
            )
        if name in wanted[:i]:
            raise InputError(f"output {name!r} is asked for twice")
