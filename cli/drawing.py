"""Where things go in the page's timeline."""

import math
import statistics
from dataclasses import dataclass

from stageline.pipeline.tools.profile import Profile
from stageline.pipeline.tools.timeline import Slice

_RUNS_ACROSS = 12  # of one of the bottleneck's workers
_MAX_BARS = 2000
_MAX_TICKS = 8


@dataclass(frozen=True)
class TimeWindow:
    """The stretch of a timeline that is drawn."""

    start: float
    seconds: float

    def shows(self, each: Slice) -> bool:
        return each.end > self.start and each.start < self.start + self.seconds

    def place(self, each: Slice) -> tuple[float, float]:
        """Its left edge and its width, in percent."""
        left, right = ((time - self.start) / self.seconds for time in (each.start, each.end))
        return 100 * max(0, left), 100 * (min(1, right) - max(0, left))

    @property
    def ticks(self) -> list[float]:
        """Round numbers of seconds since its start."""
        decade = 10.0 ** math.floor(math.log10(self.seconds / _MAX_TICKS))
        step = next(n * decade for n in (1, 2, 5, 10) if self.seconds <= n * decade * _MAX_TICKS)
        return [i * step for i in range(math.ceil(0.95 * self.seconds / step))]


def choose_window(profile: Profile) -> TimeWindow:
    """In the middle, away from filling and draining, and short enough to tell the runs apart."""
    total = max(each.end for each in profile.slices)
    runs = statistics.fmean(len(t.slices) for t in profile.tracks if t.stage == profile.slowest)
    share = min(1, _RUNS_ACROSS / max(1, runs), _MAX_BARS / len(profile.slices))
    return TimeWindow(total * (1 - share) / 2, total * share)
