"""The calls that wait for the engine: `enter`, `open_sequence`, `infer` and `stream`."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

from stageline.common.arrays import Inputs
from stageline.common.errors import InputError, PipelineStopped, StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer, End, Stream
from stageline.common.waiting import Wait
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.state import StateSequence

Item = TypeVar("Item")


def enter(engine: Engine, request: Request, wait: Wait) -> None:
    """Submit a request. Return once its `on_accept` has returned, or raise its refusal."""
    on_accept, decided = request.on_accept, False

    def decide(request: Request) -> None:
        nonlocal decided
        if not request.refusal:
            on_accept(request)
        decided = True  # its id comes earlier, and must not let the caller go on
        wait.wake()

    request.on_accept = request.on_refusal = decide
    engine.submit(request)
    if not decided and not wait.until(lambda: decided):
        engine.withdraw(request)
        wait.past_the_end(lambda: decided)
    if request.refusal:
        raise _unlinked(request.refusal)


def open_sequence(engine: Engine, wait: Wait) -> StateSequence:
    """Raises PipelineFull past `max_sequences`. The caller has to `close` it."""
    if not engine.config.state:
        raise InputError("this pipeline has no sequences; name the tensors to keep under `state`")
    sequence = StateSequence()
    try:
        enter(engine, Request((), lambda _: None, sequence=sequence), wait)
    except BaseException:
        sequence.close()
        raise
    return sequence


def infer(
    engine: Engine,
    inputs: Inputs,
    wait: Wait,
    sequence: StateSequence | None = None,
    follows: int | None = None,
) -> Result:
    """For `follows`, see `Request`."""

    def wake(_: Request) -> None:
        wait.wake()

    def is_over() -> bool:
        return request.answer is not None or request.refusal is not None

    with engine.refusals:
        checked = engine.signature.check_all(inputs)
        request = Request(checked, on_answer=wake, on_refusal=wake, deadline=wait.deadline)
        request.sequence, request.follows = sequence, follows
        try:
            engine.submit(request)
            in_time = wait.until(is_over)
        finally:
            if not is_over():
                engine.cancel(request)
        if not in_time:
            wait.past_the_end(is_over)
        if request.refusal:
            raise _unlinked(request.refusal)
    if not in_time and isinstance(request.answer, PipelineStopped):
        raise TimeoutError(f"request {request.id} had no result in time, and is cancelled")
    if isinstance(request.answer, StagelineError):
        raise _unlinked(request.answer)
    assert request.answer is not None
    return request.answer


def _unlinked(error: StagelineError) -> StagelineError:
    """A copy to raise. The request's own would close a cycle that keeps the inputs alive."""
    return copy.copy(error)


class EngineStream(Stream[Item, Request]):
    """A stream of requests to an engine.

    `unpack` turns an item into inputs. Its InputError is that item's answer.
    """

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
        """Cancel every request and end the stream. Any thread may call this, at any moment."""
        self._entering.abandon()
        self._owe(End())
        for request in self._unanswered.copy():
            self._engine.cancel(request)

    def _open(self) -> AbstractContextManager[None]:
        return self._engine.refusing.heard_by(self._end_if_refused)

    def _end_if_refused(self) -> None:
        # Requests join `_owed` as they are accepted, so this comes after all of them.
        if self._engine.refusal:
            self._owe(End(PipelineStopped(self._engine.refusal)))

    def _submit(self, item: Item) -> None:
        with self._engine.refusals:
            inputs = self._engine.signature.check_all(self._unpack(item))
            request = Request(inputs, self._on_answer, self._on_accept)
            enter(self._engine, request, self._entering)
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
