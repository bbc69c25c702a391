"""What one slot holds: a whole request or, with batching, rows of several."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from stageline.pipeline.core.batcher import Batch
from stageline.pipeline.runtime.request import Request, Run
from stageline.pipeline.worker.protocol import Report


@dataclass(eq=False, slots=True)
class SlotBatch(Batch[Request]):
    """A batch in a slot, and what has happened to it there."""

    granted: dict[int, float] = field(default_factory=dict)  # when, by the leg's serial
    ended: dict[int, float] = field(default_factory=dict)  # likewise, by stage
    failure: tuple[int, Report] | None = None  # the first, with its stage
    afresh: bool = False  # it has lost a tensor, and has to pass all stages again

    def ready_since(self, serial: int, sources: Sequence[int]) -> float:
        """When a worker with that ticket could first have run it."""
        return max([self.granted[serial], *(self.ended.get(each, 0) for each in sources)])

    def announce(self, stage: int, replica: int, run: Report) -> None:
        head = self.pieces[0]
        if head.request.on_run:
            ids = head.request.id, self.pieces[-1].request.id
            head.request.on_run(Run(stage, replica, run, *ids, head.index))

    def blame(self, stage: int, since: float) -> bool:
        """Note that a worker died running it. Returns whether it must not just run again.

        The first death may be anyone's fault. Of several pieces, any one may be the cause.
        A death after `since` is not held against it: the same accident may have caused both.
        """
        again = self.pieces[0].killed.get(stage, math.inf) < since
        for piece in self.pieces:
            piece.killed.setdefault(stage, time.monotonic())
        return again or not self.is_plain
