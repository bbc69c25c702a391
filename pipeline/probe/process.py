"""The child process that lists devices, times nodes and calls users' functions.

None of that belongs in the front process. The child runs the functions that it is sent.
"""

import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import ParamSpec, Self, TypeVar, cast

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.cores import usable_cores
from stageline.pipeline.core.interpreter import describe_exit, start_module
from stageline.pipeline.core.ort import explain
from stageline.pipeline.core.plan import Part, Placement

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
ProbeTask = Callable[[Part, Placement, Mapping[str, Array]], Value]


class Impossible(ConfigError):
    """A function's own ConfigError: what it was asked cannot be done, whatever the values."""


class ProbeProcess:
    """A handle on the child, for a `with` block.

    The first call starts the process, which dies with the thread that made that call.
    """

    def __init__(self, timeout: float = 600) -> None:
        self._timeout = timeout
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._set_up_for: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end()

    def call(
        self,
        function: Callable[Arguments, Value],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Value:
        """Whatever goes wrong in the child is a ConfigError here."""
        process, link = self._child = self._child or _start()
        try:
            link.send((function, arguments, keywords))
            if not link.poll(min(self._timeout, 86_400)):
                self._end()  # or the next call would get its late answer
                raise ConfigError(f"it did not finish in {self._timeout:g} s")
            answer = link.recv()
        except (EOFError, OSError):
            ending = describe_exit(process.wait())
            self._end()
            raise ConfigError(f"the process that ran it {ending}") from None
        if isinstance(answer, ConfigError):
            raise answer
        return cast(Value, answer)

    def run(
        self, task: ProbeTask[Value], part: Part, placement: Placement, feeds: Mapping[str, Array]
    ) -> Value:
        """Like `call`. But a stage on another machine opens nothing here, and needs no child."""
        if placement.device.site:
            try:
                return task(part, placement, feeds)
            except Exception as error:
                raise for_the_caller(error) from error
        # A GPU's driver and a function's modules stay in the process that loaded them, so another
        # of either gets a fresh one. Stages that only need ONNX Runtime can run in any.
        if part.function or placement.has_driver:
            driver = placement.device, placement.provider
            setup = (part.path, part.function) if part.function else driver
            if self._set_up_for not in (None, setup):
                self._end()
            self._set_up_for = setup
        cores = placement.cores or usable_cores()  # or it would keep an earlier stage's
        return self.call(task, part, replace(placement, cores=cores), feeds)

    def _end(self) -> None:
        """This takes along whatever users' code has started."""
        if self._child:
            (process, link), self._child = self._child, None
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            link.close()


def for_the_caller(error: Exception) -> ConfigError:
    return (Impossible if isinstance(error, ConfigError) else ConfigError)(explain(error))


def _start() -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = socket.socketpair()
    with ours, theirs:
        fd = theirs.fileno()
        process = start_module(
            __package__, os.getpid(), fd, pass_fds=[fd], stdin=subprocess.DEVNULL
        )
        return process, Connection(ours.detach())
