"""The sessions of a server's clients, from opening to expiry."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from stageline.pipeline.budget import Budget
from stageline.pipeline.repeats import Repeats
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.session import Session
from stageline.proto.arrays import Inputs
from stageline.proto.errors import NoSession, PipelineFull

LIFETIME = 600.0  # without a call
MAX_SESSIONS = 10_000


@dataclass
class _Entry:
    session: Session
    calls: int = 0
    last_used: float = field(default_factory=time.monotonic)


class Sessions:
    def __init__(self, engine: Engine, max_unread: int, max_kept: int) -> None:
        self._engine = engine
        self._unread, self._inputs = Budget(max_unread), Budget(max_kept)
        self._repeats = Repeats(max_kept)
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()

    def open(self, inputs: Inputs) -> str:
        """Returns the session's key, which cannot be guessed."""
        session = Session(self._engine, self._unread.share(), self._inputs, self._repeats)
        session.set_inputs(inputs)
        key = secrets.token_urlsafe(16)
        with self._lock:
            if len(self._entries) < MAX_SESSIONS:
                self._entries[key] = _Entry(session)
                return key
        session.close()
        raise PipelineFull(
            f"the server has {MAX_SESSIONS:,} sessions; reuse a client, or use infer()"
        )

    @contextmanager
    def use(self, key: str) -> Iterator[Session]:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                raise NoSession(
                    f"the session is unknown: it ends after {LIFETIME / 60:g} idle minutes and "
                    "with the server; set the inputs again to open a new one"
                )
            entry.calls += 1
        try:
            yield entry.session
        finally:
            with self._lock:
                entry.calls -= 1
                entry.last_used = time.monotonic()

    def owe_results(self) -> bool:
        with self._lock:
            return any(entry.session.pending for entry in self._entries.values())

    def last_fetched(self, key: str) -> float:
        """When a session that is still owed results was last in use. 0 for any other."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or not (entry.session.pending or entry.calls):
                return 0
            return time.monotonic() if entry.calls else entry.last_used

    def expire(self) -> float:
        """Close the sessions that have expired, and return the seconds until the next one may."""
        cutoff = time.monotonic() - LIFETIME
        with self._lock:
            idle = {key: each.last_used for key, each in self._entries.items() if not each.calls}
            expired = [self._entries.pop(key) for key, used in idle.items() if used <= cutoff]
        for entry in expired:
            entry.session.close()
        return min((used - cutoff for used in idle.values() if used > cutoff), default=LIFETIME)
