"""A child process in which the front process has things tried out, outside any pipeline.

It lists devices, times nodes and calls users' functions, none of which belongs in the user's own
process. Unlike a worker it is on no request's path, so it simply runs the functions it is given.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import ParamSpec, Self, TypeVar

from stageline.pipeline.interpreter import describe_exit, start_module
from stageline.pipeline.ort import explain
from stageline.pipeline.runtime.linux import die_with
from stageline.proto.errors import ConfigError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class Refused(ConfigError):
    """The function raised ConfigError: what it was asked is impossible, whatever the values."""


class Lab:
    """Use it in a `with` block, in one thread. The process starts with the first call."""

    def __init__(self, timeout: float = 600) -> None:
        self._timeout = timeout
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._child:
            process, link = self._child
            process.kill()
            process.wait()
            link.close()

    def call(
        self,
        function: Callable[Arguments, Value],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Value:
        """Whatever goes wrong over there is a ConfigError here."""
        process, link = self._child = self._child or _start()
        try:
            link.send((function, arguments, keywords))
            if not link.poll(min(self._timeout, 86_400)):
                raise ConfigError(f"it did not finish in {self._timeout:g} s")
            answer: Value | ConfigError = link.recv()
        except (EOFError, ConnectionError):
            raise ConfigError(f"the process that ran it {describe_exit(process.wait())}") from None
        if isinstance(answer, ConfigError):
            raise answer
        return answer


def _start() -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = socket.socketpair()
    with ours, theirs:
        fd = theirs.fileno()
        process = start_module(__name__, os.getpid(), fd, pass_fds=[fd], stdin=subprocess.DEVNULL)
        return process, Connection(ours.detach())


def _serve(link: Connection) -> None:
    from stageline.pipeline import lab  # the parent knows these classes by that name, not __main__

    while True:
        function, arguments, keywords = link.recv()
        try:
            answer = function(*arguments, **keywords)
        except Exception as error:
            answer = (lab.Refused if isinstance(error, ConfigError) else ConfigError)(
                explain(error)
            )
        link.send(answer)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    os.set_inheritable(int(sys.argv[2]), False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[2])))
