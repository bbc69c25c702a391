"""A stream that keeps only its newest item, and hands that over at the moment when it can start."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from stageline.common.arrays import Array, as_arrays
from stageline.common.errors import InputError
from stageline.common.stream import Answer, Wanted
from stageline.pipeline.runtime.calls import EngineStream, Item, Order
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.version import Version


class _Newest(NamedTuple):
    """An item that has not started."""

    index: int  # type: ignore[assignment]
    wanted: Wanted
    checked: Callable[[Version], list[Array]]  # raises InputError


class LatestStream(EngineStream[Item]):
    """An `EngineStream` that is also the engine's `Feed`.

        source --reader thread--> newest --take, under the dispatcher's lock--> owed --> answers

    Nothing starts while a result waits for the caller, since more results would only grow old.
    """

    def __init__(
        self,
        engine: Engine,
        source: Iterable[Item],
        unpack: Callable[[Item], Order],
        max_in_flight: int | None = None,
    ) -> None:
        super().__init__(engine, source, unpack, max_in_flight)
        self._newest: deque[_Newest] = deque()
        self._is_entering = False  # one has been taken, and is neither accepted nor refused yet
        self._started = self._answered = 0  # under the lock
        self._collected = 0

    @property
    def is_idle(self) -> bool:
        return self._started == self._answered

    def take(self, version: Version) -> Request | None:
        is_held_up = self._answered > self._collected or self._started - self._done >= self._window
        if is_held_up or self._is_entering or self._entering.abandoned or not self._newest:
            return None
        self._is_entering = True  # first, so that `_flush` sees the item in one place or the other
        try:
            index, wanted, checked = self._newest.pop()
        except IndexError:  # the reader is replacing it, and will offer the next
            self._is_entering = False
            self._entering.wake()
            return None
        request = Request((), self._on_answer, self._on_accept, self._on_refusal)
        request.index, request.wanted = index, wanted
        self._started += 1
        try:
            request.inputs = checked(version)
            self._engine.vet(request, version)
        except InputError as error:
            request.refusal = InputError(*error.args)
            self._on_refusal(request)
            return None
        return request

    def _has_room(self) -> bool:
        return True

    def _index_of(self, item: Item) -> int:
        return self._taken

    def _submit(self, item: Item) -> None:
        """A bad item waits for its turn like any other, so that the answers keep their order."""
        try:
            inputs, wanted = self._unpack(item)
            copies = {name: array.copy() for name, array in as_arrays(inputs).items()}
            checked = lru_cache(1)(lambda version: version.check(copies, wanted))
            checked(self._engine.version)  # here, and again under the lock only after a reload
            newest = _Newest(self._index_of(item), wanted, checked)
        except InputError as error:
            newest = _Newest(self._index_of(item), None, partial(_raise, error))
        with suppress(IndexError):
            self._newest.pop()
            self._engine.metrics.requests["dropped"] += 1
        self._newest.append(newest)
        self._offer()

    def _flush(self) -> None:
        self._entering.until(lambda: not (self._newest or self._is_entering))

    def _offer(self) -> None:
        if self._newest:
            self._engine.offer(self)

    def _on_accept(self, request: Request) -> None:
        super()._on_accept(request)
        self._is_entering = False
        self._entering.wake()
        self._offer()

    def _on_refusal(self, request: Request) -> None:
        """The refusal is its answer."""
        self._engine.refusals.count()
        request.answer = request.refusal
        self._on_accept(request)
        self._on_answer(request)

    def _on_answer(self, request: Request) -> None:
        self._answered += 1
        super()._on_answer(request)

    def _collect(self, pending: Request) -> Answer:
        answer = super()._collect(pending)
        answer.index = pending.index
        self._collected += 1
        self._offer()
        return answer

    def _on_finished(self) -> None:
        self._offer()


def _raise(error: InputError, _: Version) -> list[Array]:
    raise error
