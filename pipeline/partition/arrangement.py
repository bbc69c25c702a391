"""Joins the layouts of a pipeline's pieces, which compete for its devices, cores and links."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stageline.pipeline.core.plan import Device
from stageline.pipeline.partition.prediction import Layout, Predictor
from stageline.pipeline.partition.schedule import starts

_LEADERS, _BEAM = 16, 8  # options of the slowest piece, and ways to go on from each
_WORTH = 0.01  # the gain for which a further worker, threads or batching is taken

_Chosen = Mapping[int, Layout]  # by piece


class Arrangement(NamedTuple):
    """A layout for each piece, and the predicted speed of them all together."""

    layouts: tuple[Layout, ...]
    seconds: float


class Arranger(NamedTuple):
    """The search among the combinations of some pieces' layouts."""

    sources: tuple[frozenset[int], ...]  # for each piece, the earlier ones that it waits for
    predictor: Predictor
    room: Mapping[Device, float]  # bytes

    def arrange(self, options: Sequence[Sequence[Layout]]) -> list[Arrangement]:
        """One for each option of the slowest piece, with what suits that best for the others.

        So no two of them differ only in what hardly matters. Options come best first.
        """
        if not all(options):
            return []
        first, *others = sorted(
            range(len(options)), key=lambda i: -min(each.seconds for each in options[i])
        )
        shifts, found = self.predictor.shifts, []
        every = {i: [each for own in options[i] for each in shifts(own)] for i in others}
        for layout in options[first][: _LEADERS if others else None]:
            beam = [*filter(self._fits, ({first: each} for each in shifts(layout)))]
            for i in others:
                grown = (chosen | {i: each} for chosen in beam for each in every[i])
                beam = sorted(filter(self._fits, grown), key=self._score)[:_BEAM]
            for best in beam[:1]:
                layouts = tuple(best[i] for i in range(len(options)))
                found.append(Arrangement(layouts, self._seconds(best)))
        return sorted(found, key=lambda each: each.seconds)

    def lower_bound(self, options: Sequence[Sequence[Layout]], own: Sequence[float]) -> float:
        """`own` has each piece's bound."""
        if self.predictor.goal == "latency":
            return max(map(sum, zip(starts(self.sources, own), own, strict=True)))
        # Others' work adds to the slowest piece's only where they cannot go elsewhere.
        every = ([each for own in row for each in self.predictor.shifts(own)] for row in options)
        least = [
            {key: min(each.loads.get(key, 0) for each in layouts) for key in layouts[0].loads}
            for layouts in every
        ]
        return max(*own, self.predictor.period(least)) if len(own) > 1 else own[0]

    def _fits(self, chosen: _Chosen) -> bool:
        needs = sum((layout.memory for layout in chosen.values()), Counter[Device]())
        return all(size <= self.room.get(device, size) for device, size in needs.items())

    def _score(self, chosen: _Chosen) -> float:
        extras = sum(e.workers + sum(n > 1 for n in e.setting) for e in chosen.values())
        return self._seconds(chosen) * (1 + _WORTH) ** extras

    def _seconds(self, chosen: _Chosen) -> float:
        """A piece that is not chosen yet takes no time."""
        if self.predictor.goal == "latency":
            return sum(self._intervals(chosen))
        shared = self.predictor.period(layout.loads for layout in chosen.values())
        return max(shared, *(layout.seconds for layout in chosen.values()))

    def _intervals(self, chosen: _Chosen) -> Iterator[float]:
        """The times from one piece's end to the next, for a lone request.

        Pieces that run side by side slow down where together they want more than all of a thing.
        """
        left = {i: chosen[i].seconds if i in chosen else 0.0 for i in range(len(self.sources))}
        while left:
            running = [i for i in left if left.keys().isdisjoint(self.sources[i])]
            loads = {i: chosen[i].loads if i in chosen else {} for i in running}
            wanted = defaultdict[object, float](float)
            for i in running:
                for key, load in loads[i].items():
                    wanted[key] += load / chosen[i].seconds
            slowed = {i: max([1, *(wanted[key] for key in loads[i])]) for i in running}
            interval, first = min((left[i] * slowed[i], i) for i in running)
            left |= {i: max(0, left[i] - interval / slowed[i]) for i in running}
            del left[first]
            yield interval
