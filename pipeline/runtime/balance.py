"""Decides when measured cuts are to move, and when to move them back. It does no I/O.

A stage's slowdown is its live time over the time that was measured for its nodes. Only the ratios
between stages that share nodes count, since larger requests slow all of them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stageline.pipeline.core.plan import Plan

Seconds = Mapping[str, float]  # for each request, by stage
Slowdowns = Mapping[str, float]

DRIFT = 1.25  # between slowdowns, which is worth cutting the model again
STEADY = 1.15  # between two readings, up to which they tell of one state
GAIN = 1.1  # in throughput, which is worth a move
_PATIENCE = 10  # looks before a move is tried again that did not pay; it doubles each time


class Move(NamedTuple):
    """Cuts to make, for stages that have these slowdowns."""

    slowdowns: Slowdowns
    live: Seconds  # before it
    reason: str
    is_undo: bool = False


class Balance:
    """What the present cuts were made for, and what has been tried."""

    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        """The stages of each group share their nodes."""
        self._groups = groups
        self.slowdowns: Slowdowns = {}
        self._on_trial: tuple[Move, Slowdowns] | None = None  # with those from before it
        self._in_vain: Slowdowns | None = None
        self._wait = self._patience = 0

    def look(self, plan: Plan, live: Seconds) -> Move | None:
        """`live` has been measured on `plan`."""
        if trial := self._on_trial:
            (move, earlier), self._on_trial = trial, None
            before, after = max(move.live.values()), max(live.values())
            if after >= before:
                self.dismiss(move)
                reason = f"the slowest stage takes {_ms(after)}, and took {_ms(before)} before"
                return Move(earlier, live, f"the last move has not paid: {reason}", is_undo=True)
            self._patience = 0
        found = {s.name: live[s.name] / s.part.seconds for s in plan.stages if s.part.seconds}
        self._wait -= 1
        is_known = self._wait > 0 and self._in_vain and self._drift(found, self._in_vain) < DRIFT
        if is_known or self._drift(found, self.slowdowns) < DRIFT:
            return None
        times = ", ".join(f"{name!r} takes {_ms(live[name])}" for name in found)
        return Move(found, live, f"the stages have drifted apart: {times}")

    def pays(self, move: Move, new: Plan) -> bool:
        expected = {s.name: s.part.seconds * move.slowdowns.get(s.name, 0) for s in new.stages}
        slowest = max(expected[name] or seconds for name, seconds in move.live.items())
        return move.is_undo or slowest * GAIN <= max(move.live.values())

    def note(self, move: Move) -> None:
        """It has been made."""
        self._on_trial = None if move.is_undo else (move, self.slowdowns)
        self.slowdowns = move.slowdowns

    def dismiss(self, move: Move) -> None:
        """It has not paid, or cannot be made."""
        self._in_vain = move.slowdowns
        self._wait = self._patience = 2 * self._patience or _PATIENCE

    def agree(self, one: Seconds, other: Seconds) -> bool:
        return self._drift(one, other) < STEADY

    def _drift(self, now: Slowdowns, then: Slowdowns) -> float:
        changes = [[now[name] / then.get(name, 1) for name in group] for group in self._groups]
        return max((max(each) / min(each) for each in changes), default=1)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms"
