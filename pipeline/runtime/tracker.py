"""The account of a pipeline's requests: each is refused, or accepted and then answered once."""

import itertools
import time

from stageline.common.errors import (
    InputError,
    PipelineFull,
    PipelineStopped,
    SequenceExpired,
    StagelineError,
)
from stageline.common.stream import Answer
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.request import Request

_FULL = (
    "the pipeline is full, and the request was not accepted; try again, wait longer or raise `{}`"
)


class RequestTracker:
    """The open requests. It gives them their ids and answers, under the dispatcher's lock."""

    def __init__(self, metrics: Metrics) -> None:
        self.limit = "queue.depth"  # the key that says how much room there is
        self.open: set[Request] = set()
        self.refusal: str | None = None  # why no more work is taken
        self.errors = 0  # answers other than results, each of which may leave work to withdraw
        self.last_active = time.monotonic()
        self._metrics = metrics
        self._ids = itertools.count(1)

    def accept(self, request: Request) -> bool:
        """Returns whether it is to run: the pipeline or the caller may have given up meanwhile."""
        if request.accepted:  # by an instance that has given it up
            return request.answer is None
        if self.refusal:
            self.refuse(request)
            return False
        request.id = next(self._ids)
        request.accepted = self.last_active = time.monotonic()
        self.open.add(request)
        self._metrics.admission.observe(request.admitted - request.arrived)
        request.on_accept(request)
        return not (request.cancelled and self.cancel(request))

    def cancel(self, request: Request) -> bool:
        return self.answer(
            request, PipelineStopped(f"request {request.id} was cancelled"), "cancelled"
        )

    def refuse(self, request: Request, error: StagelineError | None = None) -> None:
        full = _FULL.format(self.limit)
        usual = PipelineStopped(self.refusal) if self.refusal else PipelineFull(full)
        if request.accepted:
            self.answer(request, error or usual, "error")
            return
        request.refusal, request.inputs = error or usual, ()
        request.on_refusal(request)

    def answer(self, request: Request, answer: Answer, status: str) -> bool:
        """Only the first answer counts. Returns whether this is it."""
        if request not in self.open:
            return False
        self.open.remove(request)
        self.errors += status != "ok"
        self.last_active = time.monotonic()
        self._count(request, status)
        answer.id, request.answer, request.inputs = request.id, answer, ()
        request.on_answer(request)
        return True

    def _count(self, request: Request, status: str) -> None:
        metrics = request.version.metrics if request.version else self._metrics
        metrics.answered(request, status, self.last_active)


class StepTracker(RequestTracker):
    """The tracker of a sequencer's steps, which have no ids of their own and are not counted."""

    def accept(self, request: Request) -> bool:
        request.accepted = time.monotonic()
        self.open.add(request)
        return True

    def _count(self, request: Request, status: str) -> None:
        pass


class Refusals:
    """A block in which a caller checks and submits a request. If it is turned away, that counts."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, InputError | PipelineFull | PipelineStopped | SequenceExpired):
            self.count()

    def count(self) -> None:
        self._metrics.requests["rejected"] += 1
