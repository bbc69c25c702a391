"""A pipeline that has loaded, and what the server holds for its clients."""

import math
import time

from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.rebalancer import Rebalancer
from stageline.pipeline.runtime.switching import Switcher
from stageline.server.budget import Budget
from stageline.server.replies import ReplyCache
from stageline.server.sequences import Sequences
from stageline.server.sessions import Sessions

_FETCH_GAP = 2.0  # the time that the caller of Stop has for each of its results, past the timeout


class Buffers:
    """The room that the clients of all pipelines share."""

    def __init__(self, limit: int) -> None:
        self.inputs = Budget(limit)  # of sessions
        self.replies = ReplyCache(limit)
        self.unsent = Budget(limit)  # the results that wait in streams


class Served:
    """An engine, with its clients' sessions and sequences. They last through its reloads."""

    def __init__(self, engine: Engine, buffers: Buffers) -> None:
        self.engine, self.switcher, self.unsent = engine, Switcher(engine), buffers.unsent
        self.rebalancer = Rebalancer(self.switcher)
        self.sessions = Sessions(engine, buffers.inputs, buffers.replies)
        self.sequences = Sequences(engine)
        self.triton_sequences = Sequences(engine)  # apart, since their ids are chosen by clients
        self._stoppers: dict[str, float] = {}  # the sessions that called Stop, and when it returned
        engine.delays_idle_exit = self.sessions.owe_results

    def stop(self, timeout: float | None, session: str) -> None:
        self._stoppers[session] = math.inf
        self.engine.stop(timeout)
        self._stoppers[session] = time.monotonic() if session else 0

    def deadline(self) -> float:
        """When to give up on its clients, once it is stopping."""
        last_seen = [
            max(stopped, self.sessions.last_fetched(key))
            for key, stopped in self._stoppers.copy().items()
        ]
        return max([self.engine.drain_deadline, *(seen + _FETCH_GAP for seen in last_seen)])
