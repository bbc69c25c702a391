"""What stands before the router of a pipeline with sequences, and turns requests into steps."""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from stageline.common.arrays import Array
from stageline.common.errors import InputError, SequenceExpired, StageError, StagelineError
from stageline.common.stream import Answer
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.router import Router, Services
from stageline.pipeline.stages.step import NOTHING, StateLost, Step

_MAX_REPLAYS = 20


class Setbacks:
    """What has gone wrong for a sequence since it last made progress."""

    def __init__(self) -> None:
        self._replays = 0
        # A step that is made again for a replay gets its `Request.killed` back, by its position.
        self.killed: defaultdict[int, dict[int, float]] = defaultdict(dict)

    def verdict(self, error: StagelineError) -> StagelineError | None:
        """What to tell the caller, if the sequence is not to be replayed after this error."""
        if not isinstance(error, StateLost):
            return error
        self._replays += 1
        if self._replays < _MAX_REPLAYS:
            return None
        return StageError(
            f"{error} {self._replays} times in a row; the log says why its workers die"
        )


class Sequencer(ABC):
    """The sequences of one instance. Like the router's, its methods need the dispatcher's lock.

    A step is a request to the router, with a tracker of its own: callers' ids, counts and draining
    know nothing of it. It is never cancelled, so the steps of a lane reach each worker in order.
    """

    hungry = True

    def __init__(self, router: Router, services: Services) -> None:
        self.post = services.dispatcher.post  # for callers' threads
        self._router, self._tracker, self._metrics = router, services.tracker, services.metrics
        self._outbox: deque[Request] = deque()
        self._deadline, self._reason = math.inf, ""

    @property
    @abstractmethod
    def has_room(self) -> bool: ...

    @property
    @abstractmethod
    def open(self) -> int:
        """How many sequences need this instance."""

    @abstractmethod
    def admit(self, request: Request) -> None: ...

    @abstractmethod
    def _schedule(self, now: float, hurry: bool) -> float:
        """Send the steps that are due. Returns when more will be, if nothing happens."""

    @abstractmethod
    def _expire_all(self, error: SequenceExpired) -> None: ...

    @abstractmethod
    def evacuate(self) -> list[Request]:
        """Give up those requests that another instance can take over."""

    def is_in_time(self, request: Request, now: float, again: bool = False) -> bool:
        return True  # its work is no one pass through the stages, and has no forecast

    def expire(self, deadline: float, reason: str) -> None:
        if deadline < self._deadline:
            self._deadline, self._reason = deadline, reason

    def advance(self, now: float, hurry: bool) -> float:
        if now >= self._deadline:
            self._expire_all(SequenceExpired(self._reason))
        router = self._router
        while True:
            due = min(self._schedule(now, hurry), router.advance(now, hurry))
            if not (self._outbox and router.has_room):
                return min(due, self._deadline if self.open else math.inf)
            while self._outbox and router.has_room:
                router.admit(self._outbox.popleft())

    def _send(
        self,
        step: Step,
        lane: int,
        tensors: Sequence[Array],
        then: Callable[[Answer], None],
        caller: Request,
        killed: dict[int, float],
    ) -> Request:
        """The step goes by the id of the `caller`, in the log and in profiles."""

        def done(request: Request) -> None:
            self._metrics.spent(request)
            answer = request.refusal or request.answer
            assert answer is not None
            then(answer)

        request = Request(
            [step.encode(), *tensors], done, on_refusal=done, lane=lane, killed=killed
        )
        request.id, request.on_run = caller.id, caller.on_run
        self._outbox.append(request)
        return request

    def _send_free(self, step: Step, lane: int) -> None:
        """Once any replica has stood in for another, each may have something to free."""
        plan = self._router.plan
        inputs = [step.encode(), *[NOTHING] * (len(plan.inputs) - 1)]
        for each in range(max(plan.replica_counts) if self._router.scheduler.strayed else 1):
            self._outbox.append(Request(inputs, lambda _: None, lane=lane + each))

    def _fail(self, request: Request, error: StagelineError) -> None:
        self._tracker.answer(
            request, copy.copy(error), "rejected" if isinstance(error, InputError) else "error"
        )
