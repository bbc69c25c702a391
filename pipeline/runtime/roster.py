"""Which posts have a worker, and what to do about one that has lost its own. It only decides."""

import time
from collections import Counter
from dataclasses import dataclass, field

from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.crew import Post

# Before each attempt to load, in seconds. A stage is given up when they have all failed.
BACK_OFF = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
# After workers that loaded, but then died young and before any run. Such a stage is not given up.
_FLAPPING, _YOUNG = (0.0, 0.25, 0.5, 1.0), 5.0


@dataclass
class _Outage:
    began: float = field(default_factory=time.monotonic)
    attempts: int = 0


class Roster:
    """Written by the supervisor's thread, and read by any."""

    def __init__(self, plan: Plan, patience: float) -> None:
        """A stage is also given up once it has been out for `patience` seconds."""
        self._stages = [
            [Post(i, replica) for replica in range(len(stage.replicas))]
            for i, stage in enumerate(plan.stages)
        ]
        self.posts = [post for stage in self._stages for post in stage]
        self._patience = patience
        self._pids: dict[Post, int] = {}
        self._outages: dict[Post, _Outage] = {}
        self._filled: dict[Post, float] = {}
        self._flaps: Counter[Post] = Counter()

    @property
    def complete(self) -> bool:
        return len(self._pids) == len(self.posts)

    @property
    def sound(self) -> bool:
        """Whether no stage has lost all of its workers. Parked ones are not lost."""
        return not any(map(self._is_out, range(len(self._stages))))

    def pids(self, stage: int) -> list[int]:
        return list(filter(None, map(self._pids.get, self._stages[stage])))

    def fill(self, post: Post, pid: int) -> bool:
        """Returns whether that ends an outage."""
        self._pids[post], self._filled[post] = pid, time.monotonic()
        return self._outages.pop(post, None) is not None

    def vacate(self, post: Post, proven: bool) -> float | None:
        """How long to wait before the next attempt, or None if the stage cannot come back.

        While one of its replicas serves, the others are tried for ever.
        """
        if self._pids.pop(post, None):
            flapped = not proven and time.monotonic() < self._filled[post] + _YOUNG
            self._flaps[post] = self._flaps[post] + 1 if flapped else 0
        outage = self._outages.setdefault(post, _Outage())
        if self._is_out(post.stage) and all(map(self._is_hopeless, self._stages[post.stage])):
            return None
        outage.attempts += 1
        flaps = _FLAPPING[min(self._flaps[post], len(_FLAPPING) - 1)]
        return max(flaps, BACK_OFF[min(outage.attempts, len(BACK_OFF)) - 1])

    def clear(self) -> None:
        self._pids, self._outages = {}, {}

    def _is_out(self, stage: int) -> bool:
        return all(post in self._outages for post in self._stages[stage])

    def _is_hopeless(self, post: Post) -> bool:
        outage = self._outages[post]
        return outage.attempts >= len(BACK_OFF) or time.monotonic() >= outage.began + self._patience
