"""What every back end provides."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from stageline.common.arrays import Array, DType, Shape
from stageline.pipeline.core.plan import Part, Placement

TensorLayout = tuple[DType, Shape]
Mode = Literal["eager", "capture", "replay"]
MODES: tuple[Mode, ...] = ("eager", "capture", "replay")
PHASES = ("wait", "compute", "copy")

# Gives the next request's inputs if it has arrived, so that a stage can upload them early. If that
# request is then run, `run` gets the same sequence object, so the stage can know it by identity.
Upcoming = Callable[[], Sequence[Array] | None]


class DeviceInfo(NamedTuple):
    """A device, as its driver describes it."""

    name: str
    replay: str
    memory: int  # in bytes
    driver: str  # its version: measurements hold only for the one that made them


class Found(NamedTuple):
    """A machine's devices of one kind, or why there are none."""

    devices: list[DeviceInfo]
    reason: str = ""
    cores: Sequence[int] = ()  # the CPU's cores that may be used
    quota: float = 0.0  # how many cores' worth of time may be used


class Ran(NamedTuple):
    """The report of one run."""

    mode: Mode | Literal["freed"]  # "freed" is for a step that only drops a sequence's state
    copy_seconds: float = 0.0
    held: int = 0  # the bytes of state that the stage has now


class Outputs(Protocol):
    """The place for a stage's outputs, all in order. Each call replaces the one before."""

    def reserve(self, layouts: Sequence[TensorLayout]) -> list[Array]:
        """Arrays for the stage to fill in place. Not for strings."""

    def write(self, arrays: Sequence[Array]) -> None:
        """Copy finished arrays."""


class ArrayOutputs:
    """`Outputs` in ordinary arrays."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def reserve(self, layouts: Sequence[TensorLayout]) -> list[Array]:
        self.arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
        return self.arrays

    def write(self, arrays: Sequence[Array]) -> None:
        self.arrays = list(arrays)


class Runnable(Protocol):
    """A stage, or a segment of one."""

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        """Return only once the outputs are complete and nothing reads the inputs any more.

        ConfigError means that the device can never do this. Any other error fails one request.
        """

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        """Each kernel's seconds, in running order, under a name that contains its node's."""

    def close(self) -> None: ...


class Stage(Runnable, Protocol):
    """A part that is loaded on a device."""

    device_name: str
    replay: str
    on_cpu: Sequence[str]  # for each node that its GPU or provider cannot run, the reason


class BackendModule(Protocol):
    """A module of this package that is named after a key of BACKENDS."""

    def probe(self) -> list[DeviceInfo]:
        """The devices, by index. If there is none, raise ConfigError with what to install."""

    def load(self, part: Part, placement: Placement) -> Stage: ...
