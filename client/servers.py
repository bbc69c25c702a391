"""A client's servers, and where and when it sends a request again that none has accepted."""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from stageline.client.connection import Connection, NotReached, Unreachable
from stageline.common.errors import ConfigError, PipelineFull, PipelineStopped, StagelineError
from stageline.common.waiting import check_timeout
from stageline.proto.credentials import File

Value = TypeVar("Value")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class Servers:
    """Servers of the same pipeline. A client stays with one for as long as that accepts."""

    def __init__(
        self,
        address: str | Sequence[str],
        pipeline: str | None,
        token: str | None,
        *certificates: File | None,
    ) -> None:
        if not (addresses := [address] if isinstance(address, str) else address):
            raise ConfigError("give the address of at least one server")
        self.all = [Connection(each, pipeline, token, *certificates) for each in addresses]
        self.preferred = self.all[0]
        self.stopped = False  # by this client, so that no restart is waited for

    def first_to_accept(self, call: Callable[[Connection], Value]) -> Value:
        attempts = Attempts(self, timeout=0)
        while True:
            try:
                return call(attempts.connection)
            except StagelineError as error:
                attempts.pause_after(error)


class Attempts:
    """One request's tries. Each server gets a turn, and after a pause the round begins again.

    It waits for room as long as the timeout allows, and for a restart only if there is a timeout.
    """

    def __init__(
        self, servers: Servers, timeout: float | None, only: Connection | None = None
    ) -> None:
        """`only` has the request's sequence, which a restart would lose."""
        self.connection = only or servers.preferred
        self._servers, self._only = servers, only
        check_timeout(timeout)
        self._end = math.inf if timeout is None else time.monotonic() + timeout
        self._awaits_restart = timeout is not None
        self._refusals, self._pause = 0, _FIRST_PAUSE
        self._full: PipelineFull | None = None  # in this round

    def left(self) -> float | None:
        return None if self._end == math.inf else max(0, self._end - time.monotonic())

    def pause_after(self, error: StagelineError) -> float:
        """The seconds to wait before `connection` is tried. Raises if there is no further try."""
        if isinstance(error, PipelineFull):
            self._full = error
        elif self._only or self._servers.stopped or not _was_turned_away(error):
            raise error
        line = [self._only] if self._only else self._servers.all
        self.connection = line[(line.index(self.connection) + 1) % len(line)]
        if not self._only:
            self._servers.preferred = self.connection
        self._refusals += 1
        if self._refusals % len(line):
            return 0
        full, self._full, left = self._full, None, self.left()
        if not (full or self._awaits_restart) or (left is not None and left <= self._pause):
            raise full or error
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return pause


def _was_turned_away(error: StagelineError) -> bool:
    """Of a call that has lost its connection, nobody knows whether it was accepted."""
    if isinstance(error, Unreachable):
        return isinstance(error, NotReached)
    return isinstance(error, PipelineStopped) and not error.id
