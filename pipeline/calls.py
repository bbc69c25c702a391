"""The calls that carry whole requests, `infer` and `stream`. They keep no state between calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.proto.arrays import Inputs
from stageline.proto.errors import PipelineStopped
from stageline.proto.result import Result
from stageline.proto.stream import Answer, End, Stream
from stageline.proto.waiting import Wait

Item = TypeVar("Item")


def infer(engine: Engine, inputs: Inputs, wait: Wait) -> Result:
    request = Request(on_answer=lambda _: wait.wake(), deadline=wait.deadline)
    try:
        with engine.ledger:
            engine.submit(request, engine.signature.check_all(inputs), wait)
        if not wait.until(lambda: request.answer is not None):
            raise TimeoutError(f"request {request.id} had no result in time, and is cancelled")
    except BaseException:
        engine.cancel(request)
        raise
    return request.result()


class EngineStream(Stream[Item, Request]):
    """`unpack` turns an item into inputs. Its InputError is that item's answer."""

    def __init__(
        self,
        engine: Engine,
        source: Iterable[Item],
        unpack: Callable[[Item], Inputs],
        max_in_flight: int | None = None,
    ) -> None:
        # By default: enough to fill the pipeline while as many results wait for the caller.
        super().__init__(source, 2 * engine.capacity if max_in_flight is None else max_in_flight)
        self._engine = engine
        self._unpack = unpack
        self._entering = Wait()
        self._unanswered: set[Request] = set()

    def abandon(self) -> None:
        """Cancel every request and end the stream. Any thread may call this."""
        self._entering.abandon()
        self._owe(End())
        for request in self._unanswered.copy():
            self._engine.cancel(request)

    @contextmanager
    def _open(self) -> Iterator[None]:
        try:
            with self._engine.refusing.heard_by(self._end_if_refused):
                yield
        finally:
            self.abandon()

    def _end_if_refused(self) -> None:
        # Requests join `_owed` as they are accepted, so this comes after all of them.
        if self._engine.refusal:
            self._owe(End(PipelineStopped(self._engine.refusal)))

    def _submit(self, item: Item) -> None:
        request = Request(self._on_answer, self._on_accept)
        with self._engine.ledger:
            inputs = self._engine.signature.check_all(self._unpack(item))
            self._engine.submit(request, inputs, self._entering)
        if self._entering.abandoned:
            self._engine.cancel(request)

    def _on_accept(self, request: Request) -> None:
        self._unanswered.add(request)
        self._owed.append(request)

    def _on_answer(self, request: Request) -> None:
        self._unanswered.remove(request)
        self._collecting.wake()

    def _is_due(self, pending: Request) -> bool:
        return pending.answer is not None

    def _collect(self, pending: Request) -> Answer:
        assert pending.answer is not None
        return pending.answer
