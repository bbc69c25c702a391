"""What a worker and its parent say to each other, on this machine and on any other.

parent: WorkerInit       pickled, on the worker's standard input
worker: Report 0         once it has loaded its stage, with `Ready`, or has failed to
parent: Ticket n         "this slot is yours", for n = 1, 2, ...
worker: Report n         "it is yours again", in the same order
parent: end of file      "exit"

Tickets have one size and a report tells its own, so either side takes all that waits in one read.
Each way has a socket of its own, or reading a report would wake a worker that waits for tickets.
"""

import json
import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, Self, get_args

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.stage import MODES, Mode, Stage

MAX_SLOTS = 256  # each takes one of the 1,024 descriptors that a process usually has

TICKET = struct.Struct("<QHB")  # its serial number, the slot and the task

_REPORT = struct.Struct("<2Q3dB2I")  # and then two texts, of the sizes that come last


class Task(IntEnum):
    RUN = 0
    TIME = 1  # the stage's kernels, one by one
    SKIP = 2  # which keeps a withdrawn request's place in the order


Failure = Literal[
    "failed",
    "invalid",  # the stage has refused the request's inputs
    "unsupported",  # the device can never do what was asked, whatever the values were
    "lost",  # an input that was not in the slot is gone, so the request has to start again
    "stale",  # the stage lacks the state that the request goes on from
    "unavailable",  # the worker lacks memory, files or its link, which may pass
    "dead",
]
Outcome = Mode | Literal["freed", "done"] | Failure  # a run that succeeds tells its mode

PASSED: tuple[Outcome, ...] = (*MODES, "freed")  # with these, the request goes on
_OUTCOMES: tuple[Outcome, ...] = (*PASSED, "done", *get_args(Failure))


class WorkerInit(NamedTuple):
    """All that a worker knows: its stage, and where that stage's tensors lie in a slot."""

    part: Part
    placement: Placement
    reads: Sequence[int]
    writes: Sequence[int]
    keep: Sequence[int]
    tensors: int  # in a slot
    slots: Sequence[int] = ()  # their descriptors


class Report(NamedTuple):
    """The answer to one ticket."""

    serial: int
    outcome: Outcome
    started: float = 0.0  # by time.monotonic(), which a machine's processes share
    compute: float = 0.0
    copy: float = 0.0
    error: str = ""
    detail: str = ""  # an error's traceback, or as JSON what a task other than a run has found
    held: int = 0  # the bytes of state in the worker

    def exception(self, place: object) -> ConfigError:
        """For a failure that keeps a stage from starting."""
        kind = Unavailable if self.outcome in ("unavailable", "dead") else ConfigError
        return kind(f"{place}: {self.error}")

    def encode(self) -> bytes:
        serial, outcome, started, compute, copy, error, detail, held = self
        code = _OUTCOMES.index(outcome)
        if not (error or detail):
            return _REPORT.pack(serial, held, started, compute, copy, code, 0, 0)
        texts = error.encode(errors="replace"), detail.encode(errors="replace")
        head = _REPORT.pack(serial, held, started, compute, copy, code, *map(len, texts))
        return head + b"".join(texts)


def read_reports(data: bytes) -> tuple[list[Report], bytes]:
    """Those that are whole, and the start of the next."""
    reports, at = [], 0
    while (first := at + _REPORT.size) <= len(data):
        serial, held, started, compute, copy, code, error, detail = _REPORT.unpack_from(data, at)
        if (end := first + error + detail) > len(data):
            break
        error = data[first : first + error].decode() if error else ""
        detail = data[end - detail : end].decode() if detail else ""
        outcome = _OUTCOMES[code]
        reports.append(Report(serial, outcome, started, compute, copy, error, detail, held))
        at = end
    return reports, data[at:]


class Ready(NamedTuple):
    """What a worker says of itself once it has loaded."""

    device_name: str
    replay: str
    cpu_nodes: int
    why_cpu: str
    pid: int

    @classmethod
    def of(cls, stage: Stage) -> Self:
        why_cpu = "; ".join(stage.on_cpu[:3]) + "; and more" * (len(stage.on_cpu) > 3)
        return cls(stage.device_name, stage.replay, len(stage.on_cpu), why_cpu, os.getpid())

    @classmethod
    def read(cls, report: Report) -> Self:
        return cls(*json.loads(report.detail))
