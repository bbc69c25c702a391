"""What one slot holds: a whole request or, with batching, rows of several."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.runtime.request import Request, Run, Spent
from stageline.pipeline.worker.protocol import Report


@dataclass(eq=False, slots=True)
class Piece:
    """Some rows of a request."""

    request: Request
    index: int = 0
    inputs: Sequence[Array] = ()
    rows: int = 0
    queued: float = 0.0  # when it joined the batcher
    killed: dict[int, float] = field(default_factory=dict)  # by stage: when a worker died on it


@dataclass(eq=False, slots=True)
class Batch:
    """The pieces in one slot, in the order of their rows."""

    pieces: list[Piece]
    granted: dict[int, float] = field(default_factory=dict)  # when, by the leg's serial
    ended: dict[int, float] = field(default_factory=dict)  # likewise, by stage
    failure: tuple[int, Report] | None = None  # the first, with its stage
    afresh: bool = False  # it has lost a tensor, and has to pass all stages again

    @property
    def requests(self) -> list[Request]:
        """Those that still want an answer."""
        return [piece.request for piece in self.pieces if piece.request.answer is None]

    def ready_since(self, serial: int, sources: Sequence[int]) -> float:
        """When a worker with that ticket could first have run it."""
        return max([self.granted[serial], *(self.ended.get(each, 0) for each in sources)])

    def charge(self, stage: int, replica: int, report: Report) -> None:
        started, compute, copy = report.started, report.compute, report.copy
        self.ended[stage] = ended = started + compute + copy
        for piece in self.pieces:
            request = piece.request
            if spent := request.spent.get(stage):
                spent.compute += compute
                spent.copy += copy
            else:
                request.spent[stage] = Spent(replica, started, ended, compute, copy)
        head = self.pieces[0]
        if head.request.on_run:
            ids = head.request.id, self.pieces[-1].request.id
            head.request.on_run(Run(stage, replica, report, *ids, head.index))

    def blame(self, stage: int, since: float) -> bool:
        """Note that a worker died running it. Returns whether it must not just run again.

        The first death may be anyone's fault. Of several pieces, any one may be the cause.
        A death after `since` is not held against it: the same accident may have caused both.
        """
        again = self.pieces[0].killed.get(stage, math.inf) < since
        for piece in self.pieces:
            piece.killed.setdefault(stage, time.monotonic())
        return again or len(self.pieces) > 1

    def join(self) -> Sequence[Array]:
        if len(self.pieces) == 1:
            return self.pieces[0].inputs
        return list(map(np.concatenate, zip(*(p.inputs for p in self.pieces), strict=True)))

    def deal(self, outputs: Sequence[Array]) -> list[list[Array]]:
        """A copy of each piece's rows. Raises ValueError if the outputs have other rows."""
        if len(self.pieces) == self.pieces[0].request.pieces == 1:
            return [[array.copy() for array in outputs]]
        rows = sum(piece.rows for piece in self.pieces)
        for array in outputs:
            if array.shape[:1] != (rows,):
                raise ValueError(f"{rows} rows gave an output of {list(array.shape)}")
        dealt, start = [], 0
        for piece in self.pieces:
            dealt.append([array[start : start + piece.rows].copy() for array in outputs])
            start += piece.rows
        return dealt


def join_outputs(request: Request) -> list[Array]:
    """Those of all its pieces. Raises ValueError if they cannot be joined."""
    in_order = [request.outputs.pop(index) for index in range(request.pieces)]
    by_output = list(zip(*in_order, strict=True))
    for arrays in by_output:
        if len(shapes := {array.shape[1:] for array in arrays}) > 1:
            raise ValueError(
                f"its micro-batches gave rows of different shapes, {sorted(map(list, shapes))}; "
                "pad to a fixed size, or send at most `batching.max_size` rows"
            )
    return list(map(np.concatenate, by_output))
