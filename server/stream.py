"""A client's stream, which the server holds back while too much of its output waits for it."""

from collections.abc import Callable, Iterator
from typing import Any

from stageline.pipeline.budget import Budget, answer_size
from stageline.pipeline.calls import EngineStream
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.proto.arrays import Inputs
from stageline.proto.stream import Answer
from stageline.server.gate import Context, Requests


class ServedStream(EngineStream[Any]):
    def __init__(
        self, engine: Engine, source: Requests, unpack: Callable[[Any], Inputs], unsent: Budget
    ) -> None:
        super().__init__(engine, source, unpack)
        self._requests, self._unsent = source, unsent.share()

    def serve(self, context: Context) -> Iterator[Answer]:
        if context.add_callback(self.abandon):
            yield from self.answers(return_errors=True)

    def abandon(self) -> None:
        super().abandon()
        self._unsent.close()

    def _submit(self, item: Any) -> None:
        def may_go() -> bool:
            # One request at a time is always allowed, whatever other clients leave unread.
            return self._unsent.has_room() or not (self._unanswered or self._unsent.held)

        try:
            super()._submit(item)
        finally:
            self._requests.release()
        self._entering.until(may_go, self._unsent.freed)

    def _on_answer(self, request: Request) -> None:
        self._unsent.add(answer_size(request.answer))
        super()._on_answer(request)

    def _collect(self, pending: Request) -> Answer:
        answer = super()._collect(pending)
        self._unsent.remove(answer_size(answer))
        return answer
