"""The calls that wait for the engine: `open_sequence`, `infer` and `stream`.

Each makes its request for the engine's present version, and again if a reload comes in between.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import filterfalse
from typing import TypeVar

from stageline.common.arrays import Inputs
from stageline.common.errors import InputError, PipelineStopped, StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer, End, Stream, Wanted
from stageline.common.waiting import Wait
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.state import StateSequence
from stageline.pipeline.runtime.version import Outdated, Version

Item = TypeVar("Item")
Value = TypeVar("Value")
Event = Callable[[Request], None]
Order = tuple[Inputs, Wanted]  # what a caller gives, and what it asks for
Reader = Callable[[Version], Inputs]

_NO_STATE = "this pipeline has no sequences; name the tensors to keep under `state`"


def again_if_outdated(attempt: Callable[[], Value]) -> Value:
    """`attempt` looks the version up itself, so each try is for the present one."""
    while True:
        try:
            return attempt()
        except Outdated:
            continue


def enter(engine: Engine, request: Request, version: Version, wait: Wait) -> None:
    """Submit a request. Return once its `on_accept` has returned, or raise its refusal."""
    on_accept, decided = request.on_accept, False

    def decide(request: Request) -> None:
        nonlocal decided
        if not request.refusal:
            on_accept(request)
        decided = True  # its id comes earlier, and must not let the caller go on
        wait.wake()

    request.on_accept = request.on_refusal = decide
    engine.submit(request, version)
    if not decided and not wait.until(lambda: decided):
        engine.withdraw(request)
        wait.past_the_end(lambda: decided)
    if request.refusal:
        raise _unlinked(request.refusal)


def open_sequence(engine: Engine, wait: Wait) -> StateSequence:
    """Raises PipelineFull past `max_sequences`. The caller has to `close` it."""

    def attempt() -> StateSequence:
        if not (version := engine.version).config.state:
            raise InputError(_NO_STATE)
        sequence = StateSequence(version)
        try:
            enter(engine, Request((), lambda _: None, sequence=sequence), version, wait)
            return sequence
        except BaseException:
            sequence.close()
            raise

    return again_if_outdated(attempt)


def infer(
    engine: Engine,
    inputs: Inputs,
    wait: Wait,
    sequence: StateSequence | None = None,
    follows: int | None = None,
    wanted: Wanted = None,
) -> Result:
    """For `follows`, see `Request`."""
    attempt = partial(_infer, engine, lambda _: inputs, wait, sequence, follows, wanted)
    return again_if_outdated(attempt)


def infer_from(engine: Engine, read: Reader, wait: Wait) -> Result:
    """For inputs that have no types of their own, and are read anew for each version."""
    return again_if_outdated(partial(_infer, engine, read, wait, None, None, None))


def _infer(
    engine: Engine,
    read: Reader,
    wait: Wait,
    sequence: StateSequence | None,
    follows: int | None,
    wanted: Wanted,
) -> Result:
    def wake(_: Request) -> None:
        wait.wake()

    def is_over() -> bool:
        return request.answer is not None or request.refusal is not None

    with engine.refusals:
        version = sequence.version if sequence else engine.version
        checked = version.check(read(version), wanted)
        request = Request(checked, on_answer=wake, on_refusal=wake, deadline=wait.deadline)
        request.sequence, request.follows, request.wanted = sequence, follows, wanted
        try:
            engine.submit(request, version)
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


def infer_each(engine: Engine, each_inputs: Iterable[Inputs], wait: Wait) -> list[Result]:
    """Several requests at once, within one wait. The first error ends them all."""
    requests: list[Request] = []
    try:
        for inputs in each_inputs:
            with engine.refusals:
                requests.append(_accepted(engine, (inputs, None), wait, lambda _: wait.wake()))
        for request in requests:
            if not wait.until(partial(_is_answered, request)):
                raise TimeoutError(f"request {request.id} had no result in time, and is cancelled")
            if isinstance(request.answer, StagelineError):
                raise _unlinked(request.answer)
    finally:
        for request in filterfalse(_is_answered, requests):
            engine.cancel(request)
    return [request.answer for request in requests if isinstance(request.answer, Result)]


def _is_answered(request: Request) -> bool:
    return request.answer is not None


def _accepted(
    engine: Engine, order: Order, wait: Wait, on_answer: Event, on_accept: Event = lambda _: None
) -> Request:
    def attempt() -> Request:
        version = engine.version
        request = Request(version.check(*order), on_answer, on_accept, wanted=order[1])
        enter(engine, request, version, wait)
        return request

    return again_if_outdated(attempt)


def _unlinked(error: StagelineError) -> StagelineError:
    """A copy to raise. The request's own would close a cycle that keeps the inputs alive."""
    return copy.copy(error)


class EngineStream(Stream[Item, Request]):
    """A stream of requests to an engine.

    `unpack` turns an item into an `Order`. Its InputError is that item's answer.
    """

    def __init__(
        self,
        engine: Engine,
        source: Iterable[Item],
        unpack: Callable[[Item], Order],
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
            order, events = self._unpack(item), (self._on_answer, self._on_accept)
            _accepted(self._engine, order, self._entering, *events)

    def _on_accept(self, request: Request) -> None:
        self._unanswered.add(request)
        self._owed.append(request)
        if self._entering.abandoned:  # `abandon` may have missed it
            self._engine.cancel(request)

    def _on_answer(self, request: Request) -> None:
        self._unanswered.remove(request)
        self._collecting.wake()

    def _is_due(self, pending: Request) -> bool:
        return pending.answer is not None

    def _collect(self, pending: Request) -> Answer:
        assert pending.answer is not None
        return pending.answer
