"""What the engine and a worker say to each other, on a socket that keeps message boundaries.

engine: Orders           pickled, on the worker's standard input
worker: Hello            once, when it has loaded its stage or failed to
engine: ticket           "this slot is yours"
worker: Receipt          one for each ticket, in the same order: "it is yours again"
engine: end of file      "exit"
"""

import json
import os
import struct
from typing import Literal, NamedTuple, Self

from stageline.pipeline.plan import StagePlan
from stageline.pipeline.stages.stage import MODES, Mode, Stage
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

MAX_MESSAGE = 1 << 16
TICKET = struct.Struct("I")  # the slot's number

_MAX_ERROR = 4000
_RECEIPT = struct.Struct("3dB")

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
        return json.dumps(short).encode()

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
        head = _RECEIPT.pack(self.started, self.compute, self.copy, _OUTCOMES.index(self.outcome))
        return head + self.error[:_MAX_ERROR].encode(errors="replace")

    @classmethod
    def decode(cls, message: bytes) -> Self:
        started, compute, copy, outcome = _RECEIPT.unpack_from(message)
        return cls(started, compute, copy, _OUTCOMES[outcome], message[_RECEIPT.size :].decode())
