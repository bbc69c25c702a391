"""What workers and their parent say to each other, on this machine and on any other.

parent: WorkerInit   pickled, on the worker's standard input
worker: Report 0     once it has loaded its stage, with `Ready`, or has failed to
anyone: Ticket n     "run your stage on this slot"
worker: Report n     to the parent, and then, if the run went well, Ticket n to the next workers

A worker with a Python stage or a provider may also report a line of its log at any time.

A ticket has the route of one leg: the workers that the scheduler has chosen for some stages of a
request. A worker reports before it hands on, so after its death its parent knows which tickets
are still travelling. Tickets have one size and a report tells its own, so either side takes all
that waits in one read.
"""

import json
import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, Self, get_args

from stageline.common.errors import ConfigError, Unavailable
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.core.topology import Topology
from stageline.pipeline.stages.fallback import summarize
from stageline.pipeline.stages.stage import MODES, Mode, Stage

MAX_SLOTS = 256  # each takes one of the 1,024 descriptors that a process usually has

OWN = 0xFFFF  # as a slot's number: the worker's own, for runs that are no request's
PARENT = 0xFF  # as a ticket's sender

# Its serial number, the slot, the task, the sender's stage, and the route. That has a byte for
# each stage: the number of its replica plus 1, or 0 if the stage is not on this leg.
Ticket = tuple[int, int, int, int, bytes]

_REPORT = struct.Struct("<2QH3dB2I")  # and then two texts, of the sizes that come last


class Task(IntEnum):
    """What a ticket asks of its worker."""

    RUN = 0
    TIME = 1  # the stage's kernels, one by one
    EXIT = 2
    ALONE = 3  # run, but in no stage's batch: a worker has died with this request at hand
    BATCH = 4  # from now on, join requests by the rules that stand in place of the first input
    DESCRIBE = 5  # say `Ready` again: a provider may know its nodes only once it has had shapes


Failure = Literal[
    "failed",
    "invalid",  # the stage has refused the request's inputs
    "unsupported",  # the device can never do what was asked, whatever the values were
    "lost",  # an input that was not in the slot is gone, so the request has to start again
    "stale",  # the stage lacks the state that the request goes on from
    "unavailable",  # the worker lacks memory, files or its link, which may pass
    "dead",
]
# A run that succeeds tells its mode. A stage with `batching` tells of its runs apart, as `Joined`.
# It says "working", which answers no ticket, after a batch that has finished no request.
Outcome = Mode | Literal["joined", "freed", "done", "working", "log"] | Failure

PASSED: tuple[Outcome, ...] = (*MODES, "joined", "freed")  # with these, the request goes on
_OUTCOMES: tuple[Outcome, ...] = (*PASSED, "done", "working", "log", *get_args(Failure))


class WorkerInit(NamedTuple):
    """All that a worker knows: what it runs, and its place among the others."""

    part: Part
    placement: Placement
    topology: Topology
    stage: int = 0
    replica: int = 0
    birth: int = 1  # a serial number; tickets with lower ones were for an earlier worker


class Descriptors(NamedTuple):
    """What a worker's process inherits."""

    slots: Sequence[int]  # and last its own
    inbox: int
    onward: dict[tuple[int, int], int]  # the inboxes of the next workers, by stage and replica
    reports: int

    @property
    def every(self) -> list[int]:
        return [*self.slots, self.inbox, *self.onward.values(), self.reports]


class Leg(NamedTuple):
    """Some stages that a request has been granted at once."""

    serial: int
    slot: int
    attempt: int  # the serial of the request's first leg, since it last started over
    done: int  # the stages that it has passed, as bits
    follows: int  # in a ring: the attempt whose result it still waits for, or 0
    task: int
    route: bytes


def ticket_format(topology: Topology) -> struct.Struct:
    return struct.Struct(f"<QHBB{len(topology.nodes)}s")


def starts_at_parent(topology: Topology, stage: int, route: bytes) -> bool:
    """Whether a stage needs a ticket from its parent: it begins the leg, or a link feeds it."""
    return bool(topology.awaits[stage]) or not any(route[s] for s in topology.handed_by[stage])


class Report(NamedTuple):
    """The answer to one ticket. That of a death has the serial of the worker's last ticket."""

    serial: int
    outcome: Outcome
    started: float = 0.0  # by time.monotonic(), which a machine's processes share
    compute: float = 0.0
    copy: float = 0.0
    error: str = ""  # after a run that has passed: why its outputs were not delivered
    detail: str = ""  # an error's traceback, or as JSON what a task other than a run has found
    held: int = 0  # the bytes of state in the worker
    slot: int = OWN

    def exception(self, place: object) -> ConfigError:
        """For a failure that keeps a stage from starting."""
        kind = Unavailable if self.outcome in ("unavailable", "dead") else ConfigError
        return kind(f"{place}: {self.error}")

    def encode(self) -> bytes:
        serial, outcome, started, compute, copy, error, detail, held, slot = self
        code = _OUTCOMES.index(outcome)
        if not (error or detail):
            return _REPORT.pack(serial, held, slot, started, compute, copy, code, 0, 0)
        texts = error.encode(errors="replace"), detail.encode(errors="replace")
        head = _REPORT.pack(serial, held, slot, started, compute, copy, code, *map(len, texts))
        return head + b"".join(texts)

    @staticmethod
    def decode(data: bytes) -> "Report":
        """Raises ValueError or LookupError."""
        (report,), _ = read_reports(data)
        return report


def read_reports(data: bytes) -> tuple[list[Report], bytes]:
    """Those that are whole, and the start of the next."""
    reports, at = [], 0
    while (first := at + _REPORT.size) <= len(data):
        head = _REPORT.unpack_from(data, at)
        serial, held, slot, started, compute, copy, code, error, detail = head
        if (end := first + error + detail) > len(data):
            break
        error = data[first : first + error].decode() if error else ""
        detail = data[end - detail : end].decode() if detail else ""
        outcome = _OUTCOMES[code]
        reports.append(Report(serial, outcome, started, compute, copy, error, detail, held, slot))
        at = end
    return reports, data[at:]


class Joined(NamedTuple):
    """One run of a batch. The next report after it has it in its `detail`."""

    mode: Mode
    started: float
    compute: float
    copy: float
    rows: int
    requests: int

    @classmethod
    def read(cls, report: Report) -> list[Self]:
        return [cls(*each) for each in json.loads(report.detail)] if report.detail else []


class LogLine(NamedTuple):
    """A record of a stage's log, which a report has in its `detail`."""

    level: int
    text: str

    @classmethod
    def read(cls, report: Report) -> Self:
        return cls(*json.loads(report.detail))


class Ready(NamedTuple):
    """What a worker says of itself once it has loaded."""

    device_name: str
    replay: str
    cpu_nodes: int
    why_cpu: str
    pid: int

    @classmethod
    def of(cls, stage: Stage) -> Self:
        why_cpu = summarize(stage.on_cpu)
        return cls(stage.device_name, stage.replay, len(stage.on_cpu), why_cpu, os.getpid())

    @classmethod
    def read(cls, report: Report) -> Self:
        return cls(*json.loads(report.detail))
