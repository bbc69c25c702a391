"""`generate`, over the Generate RPC."""

import math
import time
from collections.abc import Generator
from typing import Any

from stageline.client.connection import Connection, Rpc, Unreachable
from stageline.client.steps import deadline_for, pauses
from stageline.common.errors import PipelineFull
from stageline.common.generation import Question, Token
from stageline.common.waiting import Wait, in_background, uninterrupted
from stageline.proto.generation import read_tokens, write_question


class RemoteGeneration:
    """One answer from a server."""

    def __init__(self, connection: Connection, question: Question, timeout: float | None) -> None:
        self._connection = connection
        self._request = write_question(question)
        self._wait = Wait(timeout)
        self._call: Any = None

    def start(self) -> Generator[Token, None, None]:
        """Return once the server has accepted the question, or raise its refusal."""
        # A generator that has not begun would be closed without running its `finally`.
        next(tokens := self._tokens())
        return tokens

    def cancel(self) -> None:
        """Any thread may do so, at any moment, again."""
        self._wait.abandon()
        if self._call:
            in_background(self._call.cancel)  # the collector may have come from within gRPC

    def _tokens(self) -> Generator[Any, None, None]:
        try:
            yield uninterrupted(self._ask)
            while True:
                for token in self._receive():
                    yield token
                    if token.finish_reason:
                        return
        finally:
            self.cancel()

    def _ask(self) -> None:
        for pause in pauses():
            try:
                self._send()
                self._receive()
                return
            except PipelineFull:  # the server had no room for us to wait in
                if self._left() <= pause or self._is_cancelled_within(pause):
                    raise

    def _send(self) -> None:
        if (left := self._left()) < math.inf:
            self._request.timeout_seconds = left
        rpc = Rpc("Generate", self._request, deadline_for(left))
        with self._connection.explained():
            self._call = self._connection.responses(rpc)
        if self._wait.abandoned:
            self._call.cancel()

    def _receive(self) -> list[Token]:
        with self._connection.explained():
            if (response := next(self._call, None)) is None:
                raise Unreachable("the server ended the answer before its last token; ask again")
        return read_tokens(response)

    def _left(self) -> float:
        return max(0, self._wait.deadline - time.monotonic())

    def _is_cancelled_within(self, seconds: float) -> bool:
        time.sleep(seconds)
        return self._wait.abandoned
