"""One caller's inputs and order of results: `set_input`, `run` and `get_output`."""

import threading
from collections import deque
from collections.abc import Container

from stageline.pipeline.budget import Budget, answer_size, size_of
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.proto.arrays import Array, Inputs
from stageline.proto.errors import InputError, NothingPending, PipelineFull
from stageline.proto.result import Result
from stageline.proto.waiting import Bell, Wait


class Session:
    def __init__(self, engine: Engine, unread: Budget, kept: Budget) -> None:
        """`kept` counts the inputs, and the answer that may have to be given again."""
        self._engine = engine
        self._unread, self._kept = unread, kept
        self._inputs: dict[str, Array] = {}
        self._pending: deque[Request] = deque()
        self._given = 0  # answers
        self._last: Request | None = None
        self._answered = Bell()
        self._lock = threading.Lock()  # so that two callers never take the same result

    @property
    def pending(self) -> int:
        """How many results `get_output` has yet to return."""
        return len(self._pending)

    def set_inputs(self, inputs: Inputs) -> None:
        self._engine.check_open()
        self._engine.touch()
        checked = self._engine.signature.check(inputs)
        copies = {name: array.copy() for name, array in checked.items()}
        with self._lock:
            replaced = (array for name, array in self._inputs.items() if name in copies)
            growth = size_of(copies.values()) - size_of(replaced)
            if not self._kept.take(growth):
                raise PipelineFull(
                    "the server holds too many inputs for its clients; "
                    "close those that are done, use infer() or raise `server.max_buffered`"
                )
            self._inputs = self._inputs | copies

    def run(self, wait: Wait, tag: int = 0) -> int:
        engine = self._engine
        request = Request(self._on_answer, self._pending.append, tag=tag)
        with engine.admitting():
            engine.check_open()
            inputs = engine.signature.order(self._inputs)
            bells = self._unread.freed, engine.refusing
            if not wait.until(lambda: self._unread.has_room() or engine.refusal, *bells):
                raise PipelineFull(
                    "too many results are unread, and the request was not accepted; "
                    "call get_output() or raise `queue.unread`"
                )
            engine.submit(request, inputs, wait)
        return request.id

    def get_output(
        self, wait: Wait, received: int | None = None, lost_runs: Container[int] = ()
    ) -> Result:
        """A caller to whom replies can get lost says what it has heard of.

        If it has `received` one answer fewer than it was given, it gets the last one again. Runs
        with a tag in `lost_runs`, which it takes to have failed, are cancelled and skipped.
        """
        taken: Request | None = None

        def take() -> Request | None:
            nonlocal taken
            refused = self._engine.refusal  # read first: if it is set, `_pending` cannot grow
            with self._lock:
                taken = self._again(received) or self._next(received is not None, lost_runs)
                if not (taken or self._pending) and wait.timeout is None:
                    raise NothingPending
                if not (taken or self._pending) and refused:
                    self._engine.check_open()
            return taken

        self._engine.touch()
        wait.until(take, self._answered, self._engine.refusing)
        if taken is None:
            raise TimeoutError("no result came in time; a later get_output() will return it")
        return taken.result()

    def clear(self) -> None:
        """Let go of everything but the unread results."""
        with self._lock:
            self._kept.remove(size_of(self._inputs.values()))
            self._inputs = {}
            self._keep(None)

    def close(self) -> None:
        """Cancel what is running and drop what is unread. No call may be in progress."""
        self.clear()
        while self._pending:
            self._drop(self._pending.pop())

    def _again(self, received: int | None) -> Request | None:
        if received is None or received >= self._given:
            self._keep(None)
        elif received < self._given - 1 or self._last is None:
            raise InputError(f"{self._given} answers were given, and only the last can be repeated")
        return self._last

    def _next(self, keep: bool, lost_runs: Container[int]) -> Request | None:
        while self._pending and self._pending[0].tag in lost_runs:
            self._drop(self._pending.popleft())
        if not self._pending or self._pending[0].answer is None:
            return None
        request = self._pending.popleft()
        self._given += 1
        self._keep(request if keep else None)
        self._unread.remove(answer_size(request.answer))
        return request

    def _keep(self, request: Request | None) -> None:
        if self._last:
            self._kept.remove(answer_size(self._last.answer))
        if request:
            self._kept.add(answer_size(request.answer))
        self._last = request

    def _drop(self, request: Request) -> None:
        self._engine.cancel(request)
        self._unread.remove(answer_size(request.answer))

    def _on_answer(self, request: Request) -> None:
        self._unread.add(answer_size(request.answer))
        self._answered.ring()
