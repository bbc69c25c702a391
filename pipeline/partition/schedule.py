"""When things can start that each wait for some earlier ones."""

from collections.abc import Iterable, Sequence

Sources = Sequence[Iterable[int]]  # for each thing, the earlier ones that it waits for


def starts(sources: Sources, seconds: Sequence[float]) -> list[float]:
    found: list[float] = []
    for own in sources:
        found.append(max((found[each] + seconds[each] for each in own), default=0))
    return found


def depths(sources: Sources) -> list[int]:
    """How many come before each on its longest way. Things of one depth can run side by side."""
    return [*map(int, starts(sources, [1] * len(sources)))]
