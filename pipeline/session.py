"""One caller's inputs and order of results: `set_input`, `run` and `get_output`."""

import threading
from collections import deque
from collections.abc import Sequence

from stageline.pipeline.budget import Budget, answer_size, size_of
from stageline.pipeline.repeats import Repeats
from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.proto.arrays import Array, Inputs
from stageline.proto.errors import InputError, NothingPending, PipelineFull
from stageline.proto.result import Result
from stageline.proto.stream import Answer, result_of
from stageline.proto.waiting import Bell, Wait

_SMALL = 16 << 10  # a session may always have inputs of this size


class Session:
    def __init__(self, engine: Engine, unread: Budget, inputs: Budget, repeats: Repeats) -> None:
        self._engine = engine
        self._unread, self._room, self._repeats = unread, inputs, repeats
        self._inputs: dict[str, Array] = {}
        self._pending: deque[Request] = deque()
        self._given = self._last = 0  # how many answers, and the id of the last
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
            before, after = (
                size_of(self._inputs.values()),
                size_of((self._inputs | copies).values()),
            )
            if after <= max(before, _SMALL):
                self._room.add(after - before)
            elif not self._room.take(after - before):
                raise PipelineFull(
                    "the server holds too many inputs for its clients; "
                    "close those that are done, use infer() or raise `server.max_buffered`"
                )
            self._inputs = self._inputs | copies

    def run(self, wait: Wait, tag: int = 0) -> int:
        engine = self._engine
        request = Request(self._on_answer, self._pending.append, tag=tag)
        with engine.ledger:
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
        self, wait: Wait, received: int | None = None, lost_runs: Sequence[range] = ()
    ) -> Result:
        """A caller to whom replies can get lost says what it has heard of.

        If it has `received` one answer fewer than it was given, it gets the last one again. Runs
        with a tag in `lost_runs`, which it takes to have failed, are skipped.
        """
        taken: Answer | None = None

        def take() -> bool:
            nonlocal taken
            refused = self._engine.refusal  # read first: if it is set, `_pending` cannot grow
            with self._lock:
                taken = self._take(received, lost_runs)
                if taken is None and not self._pending and wait.timeout is None:
                    raise NothingPending
                if taken is None and not self._pending and refused:
                    self._engine.check_open()
            return taken is not None

        self._engine.touch()
        wait.until(take, self._answered, self._engine.refusing)
        if taken is None:
            raise TimeoutError("no result came in time; a later get_output() will return it")
        return result_of(taken)

    def clear(self) -> None:
        """Let go of everything but the unread results."""
        with self._lock:
            self._room.remove(size_of(self._inputs.values()))
            self._inputs = {}
            self._repeats.forget(self._last)

    def close(self) -> None:
        """Cancel what is running and drop what is unread. No call may be in progress."""
        self.clear()
        while self._pending:
            self._drop(self._pending.pop())

    def _take(self, received: int | None, lost_runs: Sequence[range]) -> Answer | None:
        if received == self._given - 1:
            return self._repeats.recall(self._last)
        if received not in (None, self._given):
            raise InputError(f"{self._given} answers were given, and only the last can be repeated")
        self._repeats.forget(self._last)
        while self._pending and any(self._pending[0].tag in each for each in lost_runs):
            self._drop(self._pending.popleft())
        if not self._pending or (answer := self._pending[0].answer) is None:
            return None
        self._given, self._last = self._given + 1, self._pending.popleft().id
        self._unread.remove(answer_size(answer))
        if received is not None:
            self._repeats.keep(answer)
        return answer

    def _drop(self, request: Request) -> None:
        self._engine.cancel(request)
        self._unread.remove(answer_size(request.answer))

    def _on_answer(self, request: Request) -> None:
        self._unread.add(answer_size(request.answer))
        self._answered.ring()
