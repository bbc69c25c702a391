"""A child process in which the front process has things tried out, outside any pipeline.

It lists devices, times nodes and calls users' functions, none of which belongs in the user's own
process. It simply runs the functions it is given.
"""

import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, Self, TypeVar, cast

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.interpreter import describe_exit, start_module
from stageline.pipeline.core.ort import explain
from stageline.pipeline.core.plan import Part, Placement

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Feeds = Mapping[str, Array]


class Refused(ConfigError):
    """The function raised ConfigError: what it was asked is impossible, whatever the values."""


class ProbeProcess:
    """Use it in a `with` block. The first call starts the process, which dies with that thread."""

    def __init__(self, timeout: float | None = 600) -> None:
        self._timeout = timeout
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._child:
            self.kill()
            self._child[0].wait()

    def start(self) -> "tuple[subprocess.Popen[bytes], Connection]":
        self._child = self._child or _start()
        return self._child

    def kill(self) -> None:
        """Any thread may end the calls of others. It takes along what users' code has started."""
        if self._child and self._child[0].returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child[0].pid, signal.SIGKILL)

    def call(
        self,
        function: Callable[Arguments, Value],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Value:
        """Whatever goes wrong over there is a ConfigError here."""
        self.submit(function, *arguments, **keywords)
        return cast(Value, self.result())

    def attempt(
        self,
        trial: Callable[[Part, Placement, Feeds], Value],
        part: Part,
        placement: Placement,
        feeds: Feeds,
    ) -> Value:
        """Like `call`. But a stage on another machine opens nothing here, and needs no child."""
        if not placement.device.site:
            return self.call(trial, part, placement, feeds)
        try:
            return trial(part, placement, feeds)
        except Exception as error:
            raise for_the_caller(error) from error

    def submit(
        self,
        function: Callable[Arguments, object],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        """Half of `call`. One thread may submit while another takes the results, in order."""
        process, link = self.start()
        with _alive(process):
            link.send((function, arguments, keywords))

    def result(self) -> Any:
        process, link = self.start()
        with _alive(process):
            if self._timeout and not link.poll(min(self._timeout, 86_400)):
                raise ConfigError(f"it did not finish in {self._timeout:g} s")
            answer = link.recv()
        if isinstance(answer, ConfigError):
            raise answer
        return answer


@contextmanager
def _alive(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise ConfigError(f"the process that ran it {describe_exit(process.wait())}") from None


def for_the_caller(error: Exception) -> ConfigError:
    return (Refused if isinstance(error, ConfigError) else ConfigError)(explain(error))


def _start() -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = socket.socketpair()
    with ours, theirs:
        fd = theirs.fileno()
        process = start_module(
            __package__, os.getpid(), fd, pass_fds=[fd], stdin=subprocess.DEVNULL
        )
        return process, Connection(ours.detach())
