"""One request, as its caller and the engine both see it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stageline.proto.result import Result
from stageline.proto.stream import Answer


def _nothing(request: "Request") -> None:
    pass


@dataclass(eq=False, slots=True)
class Request:
    """The engine calls `on_accept` and then `on_answer` once each, or neither if it refuses.

    It holds its lock meanwhile, so both must be quick and must not call it back.
    """

    on_answer: Callable[["Request"], None]
    on_accept: Callable[["Request"], None] = _nothing
    arrived: float = field(default_factory=time.monotonic)
    queued: float = 0.0  # when it joined the line that it is in
    id: int = 0
    slot: int = -1
    answer: Answer | None = None

    def result(self) -> Result:
        """The result of an answered request. A failed one raises its error."""
        assert self.answer is not None
        if isinstance(self.answer, Result):
            return self.answer
        raise self.answer
