"""One request, as its caller and the engine both see it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from stageline.common.arrays import Array
from stageline.common.errors import StagelineError
from stageline.common.stream import Answer, Wanted
from stageline.pipeline.worker.protocol import Report

if TYPE_CHECKING:
    from stageline.pipeline.runtime import state, version


@dataclass(slots=True)
class Spent:
    """A request's seconds in one stage."""

    replica: int
    started: float
    ended: float
    compute: float
    copy: float


class Run(NamedTuple):
    """One worker's turn at a request, or at a batch."""

    stage: int
    replica: int
    report: Report
    first: int  # the ids of its first and last request
    last: int
    piece: int  # which of the first request's it begins with


def _nothing(request: "Request") -> None:
    pass


@dataclass(eq=False, slots=True)
class Request:
    """A request, and the future of its answer.

        submitted --> waiting --+--> accepted --> answered
                                +--> refused

    The engine calls `on_refusal`, or `on_accept` and then `on_answer`, once each. It holds its lock
    meanwhile, so they must not block. Until the first of them, it may read the caller's `inputs`.
    """

    inputs: Sequence[Array]
    on_answer: Callable[["Request"], None]
    on_accept: Callable[["Request"], None] = _nothing
    on_refusal: Callable[["Request"], None] = _nothing
    on_run: Callable[[Run], None] | None = None  # likewise, for each batch that it is first in
    deadline: float = math.inf  # for its result
    wanted: Wanted = None
    index: int | None = None  # in a stream with `latest`: its place in the source
    tag: int = 0  # the caller's own number for it
    sequence: "state.StateSequence | None" = None
    # The id of the sequence's last result that the caller has got, or 0 for none. Any later one
    # never reached it, and is undone. None: the caller gets every result.
    follows: int | None = None
    lane: int | None = None  # it picks the replica in each stage
    leader: "Request | None" = None  # in a ring: its first result is to be this one's last input
    cancelled: bool = False  # set by any thread, before the engine hears of it

    version: "version.Version | None" = None  # once it is submitted; a step has none
    id: int = 0  # once it is accepted
    refusal: StagelineError | None = None
    answer: Answer | None = None

    arrived: float = field(default_factory=time.monotonic)
    admitted: float = 0.0  # when there was room for it
    accepted: float = 0.0
    spent: dict[int, Spent] = field(default_factory=dict)  # by stage
    killed: dict[int, float] = field(default_factory=dict)  # by stage: when a worker died on it
    pieces: int = 1  # that it is cut into
    outputs: dict[int, Sequence[Array]] = field(default_factory=dict)  # of those that are done
