"""What is said over the links of one instance. A message is a frame's header.

    front --Data, Leg, Withdraw, Try, Idle--> host --Data--> host
    front <-------------Done, Gone, Data----- host

A request's tensors go straight to the machines that need them. Its tickets do not: each host gets
the leg from the front, and holds a ticket back until the stage's inputs are there. `Data` goes
through the front only between hosts that have no link. A `Ping` may take any of these ways.

In a ring, the last host sends a result to the slot of the request that follows it. The front does
too, in case that request's leg came too late for this. Whichever arrives first counts.

An attempt is one pass of a request through its slot. Attempts are numbered upwards, so whatever
comes late for an earlier one is known, and dropped.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.remote.frames import Frame
from stageline.pipeline.worker.protocol import Leg
from stageline.pipeline.worker.slot import Slot

DIAL_SECONDS = 5.0
PIECE_BYTES = 128 << 10  # the unit of a ping's load


class Data(NamedTuple):
    """What a machine needs of one stage's outputs, or of the request's inputs."""

    attempt: int
    slot: int
    source: int
    machine: int
    problem: bytes = b""  # why they have not come


class Withdraw(NamedTuple):
    """Answer every ticket for the slot's present attempt, and run no more of them."""

    slot: int
    nothing: bytes = b""


class Try(NamedTuple):
    """Have a worker do a task on these inputs, in its own slot."""

    stage: int
    replica: int
    task: int
    nothing: bytes = b""


class Idle(NamedTuple):
    """These slots have no attempt under way that is older than `serial`."""

    serial: int
    slots: bytes


class Ping(NamedTuple):
    """Send `onward` straight to that machine, with a load that it is to drop. It times links."""

    machine: int
    pieces: int
    onward: bytes


class Done(NamedTuple):
    """A worker's report, with the outputs that the front needs."""

    stage: int
    replica: int
    report: bytes


class Gone(NamedTuple):
    """A worker's death, after its last report."""

    stage: int
    replica: int
    birth: int
    report: bytes


Message = Data | Leg | Withdraw | Try | Idle | Done | Gone | Ping

# A byte for the kind, then the numbers, and then the last field, which is bytes.
_NUMBERS: dict[Any, str] = {
    Data: "QHbB",
    Leg: "QHQQQB",
    Withdraw: "H",
    Try: "BBB",
    Idle: "Q",
    Done: "BB",
    Gone: "BBQ",
    Ping: "BB",
}
_KINDS = [(kind, struct.Struct(f"<B{numbers}")) for kind, numbers in _NUMBERS.items()]
_CODES = {kind: (code, layout) for code, (kind, layout) in enumerate(_KINDS)}


def encode(message: Message, tensors: Sequence[Array] = ()) -> Frame:
    """Raises ValueError if the tensors are more than a link takes."""
    code, layout = _CODES[type(message)]
    return Frame(layout.pack(code, *message[:-1]) + message[-1], tensors)


def decode(header: bytes) -> Message:
    """Raises ValueError."""
    try:
        kind, layout = _KINDS[header[0]]
        message: Message = kind(*layout.unpack_from(header)[1:], header[layout.size :])
    except (IndexError, struct.error):
        raise ValueError("a message that is none of ours") from None
    return message


def greeting(key: bytes, origin: int) -> bytes:
    """What opens a link: the key of a host's share, and the machine that calls."""
    return key + bytes([origin])


def ping_frame(header: bytes, pieces: int) -> Frame:
    return Frame(header, [np.zeros(PIECE_BYTES, np.uint8)] * pieces if pieces else [])


def data_frame(data: Data, slot: Slot, tensors: Sequence[int]) -> Frame:
    try:
        return encode(data, [slot.read(each) for each in tensors])
    except (MemoryError, OSError, ValueError) as error:
        return encode(data._replace(problem=str(error).encode() or b"no memory"))
