"""How long a new request would take, going by the stages' latest runs."""

from collections import deque
from collections.abc import Sequence

from stageline.pipeline.core.topology import Topology

_RUNS = 32  # of each stage, that it goes by
_MARGIN = 1.1  # so that what is let in at the last moment is not late by a little


class RunTimes:
    """The seconds of a stage's latest runs."""

    def __init__(self) -> None:
        self.own = deque[float](maxlen=_RUNS)
        self.shares = deque[float](maxlen=_RUNS)  # with `batching`: for each request in the run


class Forecast:
    """The times of one instance's stages. Sets of stages are bits."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.stages = [RunTimes() for _ in topology.nodes]

    def at_best(self, skipped: int) -> float:
        """With nothing in its way."""
        return max(self._remaining([min(each.own, default=0) for each in self.stages], skipped))

    def behind(self, ahead: Sequence[int], skipped: int) -> float:
        """With so many requests that have yet to pass each stage."""
        remaining = self._remaining([_mean(each.own) for each in self.stages], skipped)
        stages = zip(self._topology.nodes, ahead, self.stages, remaining, strict=True)
        return _MARGIN * max(
            rest and rest + count // node.replicas * _mean(times.shares or times.own)
            for node, count, times, rest in stages
        )

    def _remaining(self, seconds: Sequence[float], skipped: int) -> list[float]:
        """From the start of each stage to the result, or 0 for one that is skipped."""
        remaining = [0.0] * len(seconds)
        for stage, after in reversed(list(enumerate(self._topology.after))):
            if not skipped >> stage & 1:
                remaining[stage] = seconds[stage] + max((remaining[i] for i in after), default=0)
        return remaining


def _mean(seconds: deque[float]) -> float:
    return sum(seconds) / (len(seconds) or 1)
