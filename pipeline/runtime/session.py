"""One caller's inputs and order of results: `set_input`, `run` and `get_output`."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from stageline.common.arrays import Array, Inputs, as_arrays
from stageline.common.errors import NothingPending, PipelineFull
from stageline.common.result import Result
from stageline.common.stream import Answer, answer_size, result_of
from stageline.common.waiting import Bell, Wait
from stageline.pipeline.runtime.calls import again_if_outdated, enter
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request


class Session:
    """The inputs that are set, and the requests whose answers are unread.

    A call may be interrupted at any line, so it takes no lock.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inputs: dict[str, Array] = {}  # as they were given, since a reload may change types
        self._pending: deque[Request] = deque()
        self._answered_bytes = self._taken_bytes = 0  # the first under the dispatcher's lock
        self._answered, self._freed = Bell(), Bell()

    def set_inputs(self, inputs: Inputs) -> None:
        self._engine.check_open()
        self._engine.touch()
        self._engine.version.signature.check(arrays := as_arrays(inputs))
        self._set({name: array.copy() for name, array in arrays.items()})

    def run(self, wait: Wait, tag: int = 0) -> int:
        return again_if_outdated(partial(self._run, self._inputs.copy(), wait, tag))

    def get_output(self, wait: Wait) -> Result:
        return self._wait_for(self._take, wait)

    def _run(self, given: Mapping[str, Array], wait: Wait, tag: int) -> int:
        engine, version = self._engine, self._engine.version
        with engine.refusals:
            engine.check_open()
            inputs = version.signature.check_all(version.signature.known(given))
            request = Request(inputs, self._on_answer, self._pending.append, tag=tag)
            if not wait.until(
                lambda: self._has_room() or engine.refusal, self._freed, engine.refusing
            ):
                raise PipelineFull(
                    "too many results are unread, and the request was not accepted; "
                    "call get_output() or raise `queue.unread`"
                )
            try:
                enter(engine, request, version, wait)
            except BaseException:
                engine.cancel(request)  # the caller has no id, so it expects no answer
                raise
        return request.id

    def _wait_for(self, take: Callable[[], Answer | None], wait: Wait) -> Result:
        taken: Answer | None = None

        def has_taken() -> bool:
            nonlocal taken
            refused = self._engine.refusal  # read first: if it is set, `_pending` cannot grow
            if (taken := take()) is None and not self._pending:
                if wait.timeout is None:
                    raise NothingPending
                if refused:
                    self._engine.check_open()
            return taken is not None

        self._engine.touch()
        wait.until(has_taken, self._answered, self._engine.refusing)
        if taken is None:
            raise TimeoutError("no result came in time; a later get_output() will return it")
        return result_of(taken)

    def _take(self, lost_runs: Sequence[range] = ()) -> Answer | None:
        """The oldest answer. Runs that their caller takes to have failed are skipped."""
        with suppress(IndexError):
            while True:
                first = self._pending[0]
                if not first.cancelled and any(first.tag in each for each in lost_runs):
                    self._engine.cancel(first)
                if first.answer is None:
                    break
                with suppress(ValueError):  # another caller has been quicker
                    self._pending.remove(first)
                    self._release(answer_size(first.answer))
                    if not first.cancelled:
                        return first.answer
        return None

    def _set(self, inputs: Mapping[str, Array]) -> None:
        self._inputs.update(inputs)

    def _has_room(self) -> bool:
        answered = self._answered_bytes
        if not self._pending:  # in case an interrupt has kept some from being released
            self._taken_bytes = answered
        return answered - self._taken_bytes < self._engine.config.queue.unread

    def _hold(self, size: int) -> None:
        self._answered_bytes += size

    def _release(self, size: int) -> None:
        self._taken_bytes += size
        self._freed.ring()

    def _on_answer(self, request: Request) -> None:
        self._hold(answer_size(request.answer))
        self._answered.ring()
