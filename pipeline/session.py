"""One caller's inputs and order of results: `set_input`, `run` and `get_output`."""

import threading
from collections import deque

from stageline.pipeline.runtime.engine import Engine
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.unread import Unread
from stageline.proto.arrays import Array, Inputs
from stageline.proto.errors import NothingPending, PipelineFull
from stageline.proto.result import Result
from stageline.proto.waiting import Bell, Wait


class Session:
    def __init__(self, engine: Engine, unread: Unread) -> None:
        self._engine = engine
        self._unread = unread
        self._inputs: dict[str, Array] = {}
        self._pending: deque[Request] = deque()
        self._answered = Bell()
        self._lock = threading.Lock()  # so that two callers never take the same result

    @property
    def pending(self) -> int:
        """How many results `get_output` has yet to return."""
        return len(self._pending)

    def set_inputs(self, inputs: Inputs) -> None:
        self._engine.check_open()
        self._engine.touch()
        copies = {name: a.copy() for name, a in self._engine.signature.check(inputs).items()}
        self._inputs.update(copies)

    def run(self, wait: Wait) -> int:
        engine = self._engine
        request = Request(self._on_answer, self._pending.append)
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

    def get_output(self, wait: Wait) -> Result:
        taken: list[Request] = []

        def take() -> list[Request]:
            refused = self._engine.refusal  # read first: if it is set, `_pending` cannot grow
            with self._lock:
                if self._pending and self._pending[0].answer is not None:
                    taken.append(self._pending.popleft())
                elif not self._pending and wait.timeout is None:
                    raise NothingPending
                elif not self._pending and refused:
                    self._engine.check_open()
            return taken

        self._engine.touch()
        if not wait.until(take, self._answered, self._engine.refusing):
            raise TimeoutError("no result came in time; a later get_output() will return it")
        self._unread.remove(taken[0])
        return taken[0].result()

    def close(self) -> None:
        """Cancel what is running and drop what is unread. No call may be in progress."""
        while self._pending:
            request = self._pending.pop()
            self._engine.cancel(request)
            self._unread.remove(request)

    def _on_answer(self, request: Request) -> None:
        self._unread.add(request)
        self._answered.ring()
