"""What the engine and a worker say to each other.

engine: Orders           pickled, on the worker's standard input
worker: Hello            once, when it has loaded its stage or failed to
engine: ticket           one byte, a slot's number: "this slot is yours"
worker: Receipt          one for each ticket, in the same order: "it is yours again"
engine: end of file      "exit"

A Hello is one line, and a Receipt tells its size. So either side takes all that waits in one read.
Each way has a socket of its own, or reading a receipt would wake a worker that waits for tickets.
"""

import json
import os
import struct
from typing import Literal, NamedTuple, Self

from stageline.pipeline.plan import StagePlan
from stageline.pipeline.stages.stage import MODES, Mode, Stage
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

MAX_SLOTS = 256  # and each takes two of the 1,024 descriptors that a process usually has

_MAX_ERROR = 4000
_RECEIPT = struct.Struct("3dBH")  # and then the error, of the size that comes last

# "unsupported": the device can never do what was asked, whatever the values were.
# "skipped": the request had been withdrawn.
# "lost": an input that was not in the slot is gone, so the request has to start again.
Outcome = Mode | Literal["failed", "unsupported", "skipped", "lost"]
_OUTCOMES: tuple[Outcome, ...] = (*MODES, "failed", "unsupported", "skipped", "lost")


def outcome_of(error: Exception) -> Outcome:
    return "unsupported" if isinstance(error, ConfigError) else "failed"


class Orders(NamedTuple):
    stage: StagePlan
    replica: int
    tensors: int  # in a slot
    slots: list[int]  # their descriptors
    trial: list[Array] | None  # inputs to run before saying Hello


class Hello(NamedTuple):
    device_name: str = ""
    replay: str = ""
    cpu_nodes: int = 0
    why_cpu: str = ""
    pid: int = 0
    error: str = ""

    @classmethod
    def of(cls, stage: Stage) -> Self:
        why_cpu = "; ".join(stage.on_cpu[:3]) + "; and more" * (len(stage.on_cpu) > 3)
        return cls(stage.device_name, stage.replay, len(stage.on_cpu), why_cpu, os.getpid())

    def encode(self) -> bytes:
        short = self._replace(why_cpu=self.why_cpu[:_MAX_ERROR], error=self.error[:_MAX_ERROR])
        return json.dumps(short).encode() + b"\n"

    @classmethod
    def decode(cls, message: bytes) -> Self:
        return cls(*json.loads(message))


class Receipt(NamedTuple):
    started: float  # by time.monotonic(), which all processes share
    compute: float
    copy: float
    outcome: Outcome
    error: str = ""

    def encode(self) -> bytes:
        started, compute, copy, outcome, error = self
        text = error[:_MAX_ERROR].encode(errors="replace") if error else b""
        return _RECEIPT.pack(started, compute, copy, _OUTCOMES.index(outcome), len(text)) + text


def read_receipts(data: bytes) -> tuple[list[Receipt], bytes]:
    """Those that are whole, and the start of the next."""
    receipts, at = [], 0
    while (start := at + _RECEIPT.size) <= len(data):
        started, compute, copy, outcome, size = _RECEIPT.unpack_from(data, at)
        if start + size > len(data):
            break
        at = start + size
        receipts.append(
            Receipt(started, compute, copy, _OUTCOMES[outcome], data[start:at].decode())
        )
    return receipts, data[at:]
