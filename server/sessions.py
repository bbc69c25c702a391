"""The sessions of a server's clients, from opening to expiry."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from stageline.common.arrays import Array, Inputs, size_of
from stageline.common.errors import InputError, NoSession, PipelineFull
from stageline.common.result import Result
from stageline.common.stream import Answer
from stageline.common.waiting import Wait
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.session import Session
from stageline.server.budget import Budget
from stageline.server.limits import SMALL
from stageline.server.replies import ReplyCache

LIFETIME = 600.0  # without a call
MAX_SESSIONS = 10_000


class ServedSession(Session):
    """A session that shares its limits with others, and whose replies can get lost."""

    def __init__(self, engine: Engine, unread: Budget, inputs: Budget, replies: ReplyCache) -> None:
        super().__init__(engine)
        self._unread, self._room, self._replies, self._freed = unread, inputs, replies, unread.freed
        self._given = self._last = 0  # how many answers, and the id of the last
        self._lock = threading.Lock()
        # `Sessions` keeps these three, under its own lock.
        self.calls, self.last_used = 0, time.monotonic()
        self.closing = False  # it ends as soon as no call uses it

    @property
    def pending(self) -> int:
        """How many results `get_output` has yet to return."""
        return len(self._pending)

    def get_output(
        self, wait: Wait, received: int | None = None, lost_runs: Sequence[range] = ()
    ) -> Result:
        """The client says what it has heard of.

        If it has `received` one answer fewer than it was given, it gets the last one again. Runs
        with a tag in `lost_runs`, which it takes to have failed, are skipped.
        """
        return self._wait_for(partial(self._give, received, lost_runs), wait)

    def _give(self, received: int | None, lost_runs: Sequence[range]) -> Answer | None:
        with self._lock:
            if received == self._given - 1:
                return self._replies.recall(self, self._last)
            if received not in (None, self._given):
                raise InputError(f"{self._given} answers were given; only the last can be repeated")
            self._replies.forget(self)
            if (answer := self._take(lost_runs)) is not None:
                self._given, self._last = self._given + 1, answer.id
                if received is not None:
                    self._replies.keep(self, answer)
            return answer

    def clear(self) -> None:
        """Let go of everything but the unread results."""
        with self._lock:
            self._room.remove(size_of(self._inputs.values()))
            self._inputs = {}
            self._replies.forget(self)

    def close(self) -> None:
        """Cancel what is running and drop what is unread. No call may be in progress."""
        self.clear()
        self._unread.close()
        while self._pending:
            self._engine.cancel(self._pending.pop())

    def _set(self, inputs: Mapping[str, Array]) -> None:
        with self._lock:
            before = size_of(self._inputs.values())
            after = size_of({**self._inputs, **inputs}.values())
            if after <= max(before, SMALL):  # any session may have small inputs
                self._room.add(after - before)
            elif not self._room.take(after - before):
                raise PipelineFull(
                    "the server holds too many inputs for its clients; "
                    "close those that are done, use infer() or raise `server.max_buffered`"
                )
            super()._set(inputs)

    def _has_room(self) -> bool:
        return self._unread.has_room()

    def _hold(self, size: int) -> None:
        self._unread.add(size)

    def _release(self, size: int) -> None:
        self._unread.remove(size)


class Sessions:
    """The open sessions, by their keys."""

    def __init__(self, engine: Engine, inputs: Budget, replies: ReplyCache) -> None:
        self._engine, self._inputs, self._replies = engine, inputs, replies
        self.unread = Budget(engine.config.queue.unread)
        self._sessions: dict[str, ServedSession] = {}
        self._lock = threading.Lock()

    def open(self, inputs: Inputs) -> str:
        """Returns the session's key, which cannot be guessed."""
        session = ServedSession(self._engine, self.unread.share(), self._inputs, self._replies)
        session.set_inputs(inputs)
        key = secrets.token_urlsafe(16)
        with self._lock:
            if len(self._sessions) < MAX_SESSIONS:
                self._sessions[key] = session
                return key
        session.close()
        raise PipelineFull(
            f"the server has {MAX_SESSIONS:,} sessions; reuse a client, or use infer()"
        )

    @contextmanager
    def use(self, key: str, and_close: bool = False) -> Iterator[ServedSession]:
        with self._lock:
            if (session := self._sessions.get(key)) is None:
                raise NoSession(
                    f"the session is unknown: it ends after {LIFETIME / 60:g} idle minutes and "
                    "with the server; set the inputs again to open a new one"
                )
            session.calls += 1
            session.closing |= and_close
        try:
            yield session
        finally:
            with self._lock:
                session.calls -= 1
                session.last_used = time.monotonic()
                over = session.closing and not session.calls and self._sessions.pop(key)
            if over:
                session.close()

    def owe_results(self) -> bool:
        with self._lock:
            return any(session.pending for session in self._sessions.values())

    def last_fetched(self, key: str) -> float:
        """When a session that is still owed results was last in use. 0 for any other."""
        with self._lock:
            session = self._sessions.get(key)
            if session is None or not (session.pending or session.calls):
                return 0
            return time.monotonic() if session.calls else session.last_used

    def close(self) -> None:
        """Give back what they hold of the server's room, once their pipeline has ended."""
        with self._lock:
            for session in self._sessions.values():
                session.clear()

    def expire(self) -> float:
        """Close the sessions that have expired, and return the seconds until the next one may."""
        cutoff = time.monotonic() - LIFETIME
        with self._lock:
            idle = {key: each.last_used for key, each in self._sessions.items() if not each.calls}
            expired = [self._sessions.pop(key) for key, used in idle.items() if used <= cutoff]
        for session in expired:
            session.close()
        return min((used - cutoff for used in idle.values() if used > cutoff), default=LIFETIME)
