"""One request, as its caller and the engine both see it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stageline.pipeline.ticket import Receipt
from stageline.proto.arrays import Array
from stageline.proto.result import Result
from stageline.proto.stream import Answer, result_of


@dataclass(slots=True)
class Spent:
    """A request's seconds in one stage."""

    replica: int
    wait: float
    compute: float
    copy: float


class Run(NamedTuple):
    """One worker's turn at a request, or at a batch."""

    stage: int
    replica: int
    receipt: Receipt
    first: int  # the ids of its first and last request
    last: int
    piece: int  # which of the first request's it begins with


def _nothing(request: "Request") -> None:
    pass


@dataclass(eq=False, slots=True)
class Request:
    """The engine calls `on_accept` and then `on_answer` once each, or neither if it refuses.

    It holds its lock meanwhile, so both must be quick and must not call it back.
    """

    on_answer: Callable[["Request"], None]
    on_accept: Callable[["Request"], None] = _nothing
    on_run: Callable[[Run], None] | None = None  # likewise, for each batch that it is first in
    arrived: float = field(default_factory=time.monotonic)
    deadline: float = math.inf  # for its result
    accepted: float = 0.0
    id: int = 0
    tag: int = 0  # the caller's own number for it
    answer: Answer | None = None
    slots: set[int] = field(default_factory=set)  # that hold some of its rows
    spent: dict[int, Spent] = field(default_factory=dict)  # by stage
    pieces: int = 1  # that it was cut into
    outputs: dict[int, list[Array]] = field(default_factory=dict)  # of those that are done

    def result(self) -> Result:
        """The result of an answered request. A failed one raises its error."""
        assert self.answer is not None
        return result_of(self.answer)
