"""What a GPU back end provides."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.kernels.program import Launch
from stageline.pipeline.kernels.steps import Product
from stageline.pipeline.stages.stage import DeviceInfo, Upcoming

Memory = Any  # a block of device memory, freed with its last reference
Module = Any  # compiled kernels, loaded
Command = Any  # a kernel or a library's routine, with its arguments

log = logging.getLogger(__name__)


class Unsuited(Exception):
    """A refusal to do the work in this way, which the device may still do in another."""


class LaunchError(Exception):
    """A failure to launch the command at `position` in a job."""

    def __init__(self, position: int, error: Exception) -> None:
        super().__init__(f"a launch failed: {error}")
        self.position = position


class Region(NamedTuple):
    """A range of bytes in device memory."""

    memory: Memory
    offset: int
    size: int


class Job(NamedTuple):
    """Commands, and the regions through which their inputs and outputs pass."""

    commands: Sequence[Command]
    inputs: Sequence[Region]
    outputs: Sequence[Region]


class Runner(Protocol):
    """One way to do a job. It holds no reference to the memory that the commands use."""

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], upcoming: Upcoming | None = None
    ) -> float:
        """Copy in, compute, and copy out. Returns the seconds that the host spent copying."""

    def close(self) -> None: ...


class Driver(Protocol):
    """A vendor's calls for one device."""

    info: DeviceInfo
    compiler: str  # with `info`, this settles what comes of a text
    prelude: str
    serial: bool  # see `Target`
    builds_singly: bool  # its compiler is trusted with only one kernel at a time

    @property
    def libraries(self) -> Collection[str]: ...

    def check(self) -> None:
        """Call `abandon` if the context is lost. An error from any other call may mean that."""

    def allocate(self, size: int) -> Memory: ...

    def fill(self, region: Region, byte: int) -> None: ...

    def upload(self, region: Region, array: Array) -> None: ...

    def compile(self, text: str) -> bytes:
        """What it raises has the compiler's log."""

    def load(self, binary: bytes) -> Module: ...

    def bind(
        self, module: Module, launch: Launch, arguments: Sequence[Region | np.generic]
    ) -> Command: ...

    def bind_library(self, product: Product, a: Region, b: Region, out: Region) -> Command: ...

    def launcher(self, job: Job) -> Runner:
        """Launches the commands with `launch_each`."""

    def recorders(self, job: Job) -> Mapping[str, Callable[[], Runner]]:
        """The ways in which it can record the job, if any. Recording runs nothing."""


def launch_each(commands: Sequence[Command], launch: Callable[[Command], Any]) -> list[Any]:
    """Returns what `launch` gave for each."""
    launched = []
    for position, command in enumerate(commands):
        try:
            launched.append(launch(command))
        except Exception as error:  # each vendor has its own
            raise LaunchError(position, error) from error
    return launched


def abandon(device: DeviceInfo, error: Exception) -> NoReturn:
    """A context that is lost stays so for this process. Dying gets the stage a new one."""
    log.error("%s has failed: %s", device.name, error)
    os._exit(1)
