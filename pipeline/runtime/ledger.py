"""The account of a pipeline's requests: each is refused, or accepted and then answered once."""

import itertools
import threading
import time

from stageline.pipeline.plan import Plan
from stageline.pipeline.runtime.metrics import Metrics
from stageline.pipeline.runtime.request import Request
from stageline.pipeline.runtime.scheduler import Scheduler
from stageline.proto.errors import InputError, PipelineFull, PipelineStopped
from stageline.proto.stream import Answer


class Ledger:
    """`accept` and `settle` need the engine's lock to be held."""

    def __init__(self, plan: Plan, scheduler: Scheduler) -> None:
        self.open: set[Request] = set()
        self.metrics = Metrics(plan.stages, scheduler, self.open)
        self.last_active = time.monotonic()
        self._ids = itertools.count(1)
        self._refusing = threading.Lock()

    def __enter__(self) -> None:
        """A block that checks and submits a request. If it is turned away there, that counts."""

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, (InputError, PipelineFull, PipelineStopped)):
            self.count_refusal()

    def count_refusal(self) -> None:
        with self._refusing:
            self.metrics.requests["rejected"] += 1

    def accept(self, request: Request, admitted: float) -> None:
        request.id = next(self._ids)
        request.accepted = self.last_active = time.monotonic()
        self.open.add(request)
        self.metrics.admission.observe(admitted - request.arrived)
        request.on_accept(request)

    def settle(self, request: Request, answer: Answer, status: str) -> bool:
        """Only the first answer counts. Returns whether this is it."""
        if request not in self.open:
            return False
        self.open.remove(request)
        self.last_active = time.monotonic()
        self.metrics.requests[status] += 1
        for stage, spent in request.spent.items():
            self.metrics.stages[stage].observe(spent)
        if status == "ok":
            self.metrics.request.observe(self.last_active - request.arrived)
        answer.id, request.answer = request.id, answer
        return True
