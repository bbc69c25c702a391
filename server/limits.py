"""Who may call, and how much at once. These rules know no transport."""

import hmac
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TypeVar

from stageline.common.errors import NotAuthenticated, PipelineFull
from stageline.server.budget import Budget

Value = TypeVar("Value")

MAX_CALLS = 512  # of each method, so that none can keep out another
MAX_IDLE = 256  # calls that their clients keep for a further request
FLUSH_SECONDS = 1.0  # for the last replies to leave, when a port closes
SMALL = 16 << 10  # such a message is never refused for its size, so that results can be fetched


def weight(size: int) -> int:
    """The memory that a message counts for. It is held as it came, parsed, and as arrays."""
    return 3 * size if size > SMALL else 0


class EvictingSet:
    """Open calls or connections that need no token. Past the limit, the oldest is ended.

    Anyone can open them and send nothing. If the newest were refused, the idle would keep out
    every probe, which needs its place only for a moment.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._members: dict[Hashable, Callable[[], object]] = {}
        self._lock = threading.Lock()

    def add(self, member: Hashable, end: Callable[[], object]) -> None:
        """`end` must not block. It is never called once `discard` has returned."""
        with self._lock:
            self._members[member] = end
            if len(self._members) > self._limit:
                self._members.pop(next(iter(self._members)))()

    def discard(self, member: Hashable) -> None:
        with self._lock:
            self._members.pop(member, None)


class Limits:
    """A server's token and limits. What a call takes goes on `held`, to give back at its end."""

    def __init__(
        self, token: str | None, max_buffered: int, on_full: Callable[[str], None] = lambda _: None
    ) -> None:
        """`on_full` gets the method of each call that there is no room for."""
        self.buffered = Budget(max_buffered)
        self._token, self._on_full = token and token.encode(), on_full
        self._calls: dict[str, Budget] = {}
        self._idle = Budget(MAX_IDLE)

    def open_methods(self) -> list[str]:
        return [method for method, calls in self._calls.copy().items() if calls.held]

    def authenticate(self, authorization: str) -> None:
        scheme, _, token = authorization.encode(errors="replace").partition(b" ")
        if self._token and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)
        ):
            raise NotAuthenticated("the token is wrong" if authorization else "a token is needed")

    def admit_call(self, method: str, held: ExitStack) -> None:
        calls = self._calls.get(method) or self._calls.setdefault(method, Budget(MAX_CALLS))
        if not calls.take(1):
            self._on_full(method)
            raise PipelineFull(f"{MAX_CALLS} calls of this kind are open; try again later")
        held.callback(calls.remove, 1)

    def admit_message(self, method: str, size: int, held: ExitStack) -> None:
        if needed := weight(size):
            if not self.buffered.take(needed):
                raise self.no_room(method)
            held.callback(self.buffered.remove, needed)

    def no_room(self, method: str) -> PipelineFull:
        """Count a message that does not fit `buffered`, and return its refusal."""
        self._on_full(method)
        return PipelineFull(
            "too many bytes are waiting, and the request was not accepted; "
            "try again or raise `server.max_buffered`"
        )

    def idle(self, method: str, wait: Callable[[], Value]) -> Value | None:
        """Have a call wait without counting as open. None at once, if too many do."""
        if not self._idle.take(1):
            return None
        self._calls[method].remove(1)
        try:
            return wait()
        finally:
            self._calls[method].add(1)
            self._idle.remove(1)
