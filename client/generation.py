"""`generate`, over the Generate RPC."""

import time
from collections.abc import Generator
from typing import Any

from stageline.client.connection import Rpc, Unreachable
from stageline.client.servers import Attempts, Servers
from stageline.client.steps import deadline_for
from stageline.common.errors import PipelineStopped, StagelineError
from stageline.common.generation import Question, Token
from stageline.common.waiting import in_background, uninterrupted
from stageline.proto.generation import read_tokens, write_question


class RemoteGeneration:
    """One answer from a server."""

    def __init__(self, servers: Servers, question: Question, timeout: float | None) -> None:
        self._attempts = Attempts(servers, timeout)
        self._request = write_question(question)
        self._cancelled = False
        self._call: Any = None

    def start(self) -> Generator[Token, None, None]:
        """Return once the server has accepted the question, or raise its refusal."""
        # A generator that has not begun would be closed without running its `finally`.
        next(tokens := self._tokens())
        return tokens

    def cancel(self) -> None:
        """Any thread may do so, at any moment, again."""
        self._cancelled = True
        if self._call:
            in_background(self._call.cancel)  # the collector may have come from within gRPC

    def _tokens(self) -> Generator[Any, None, None]:
        try:
            yield uninterrupted(self._ask)
            tokens = self._receive_first()
            while True:
                for token in tokens:
                    yield token
                    if token.finish_reason:
                        return
                tokens = self._receive()
        finally:
            self.cancel()

    def _ask(self) -> None:
        while True:
            try:
                self._send()
                self._receive()
                return
            except StagelineError as error:
                self._pause_after(error)

    def _receive_first(self) -> list[Token]:
        """A question that waits for a place is refused only now, if its server begins to drain."""
        while True:
            try:
                return self._receive()
            except PipelineStopped as error:
                self._pause_after(error)
            uninterrupted(self._ask)

    def _send(self) -> None:
        self._connection, left = self._attempts.connection, self._attempts.left()
        if left is not None:
            self._request.timeout_seconds = left
        rpc = Rpc("Generate", self._request, deadline_for(left))
        with self._connection.explained():
            self._call = self._connection.responses(rpc)
        if self._cancelled:
            self._call.cancel()

    def _receive(self) -> list[Token]:
        with self._connection.explained():
            if (response := next(self._call, None)) is None:
                raise Unreachable("the server ended the answer before its last token; ask again")
        return read_tokens(response)

    def _pause_after(self, error: StagelineError) -> None:
        time.sleep(self._attempts.pause_after(error))
        if self._cancelled:
            raise error
