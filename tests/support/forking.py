"""Spares the workers, probes and commands that a test starts their imports, by forking them.

Each is still a child of the test's process, with the arguments, descriptors and environment that
`Popen` was given. What a command starts in turn is a fresh interpreter. So is everything in a test
that is marked `fresh`, or under `pytest --fresh`.
"""

import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from subprocess import Popen
from types import SimpleNamespace

import pytest

from tests.support import forkserver

_STAGES = "stageline.pipeline.probe.tasks", "stageline.pipeline.stages.segments"
_IMPORTS = {
    ("-P", "-m", "stageline.pipeline.worker.main"): _STAGES,
    ("-P", "-m", "stageline.pipeline.probe"): _STAGES,
    ("-m", "stageline.cli"): ("typer", "stageline.pipeline.pipeline", "stageline.server.server"),
}
# No import reads these. Any other change of the environment gets a fork server of its own.
_OF_EACH_TEST = "GRPC_VERBOSITY", "PYTEST_CURRENT_TEST", "XDG_CACHE_HOME"
_PR_SET_CHILD_SUBREAPER = 36

_servers = {}
_lock = threading.Lock()


class ForkServer:
    """A handle on a process that runs `forkserver`."""

    def __init__(self, imports, environment):
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for end in self._link, theirs:
            end.setblocking(True)
        with theirs:
            command = [sys.executable, "-P", forkserver.__file__, *imports]
            self._process = Popen(command, stdin=theirs, env=environment)

    def fork(self, request, fds):
        with _adopting():
            socket.send_fds(self._link, [json.dumps(request).encode()], fds)
            return int(self._link.recv(32))

    def close(self):
        self._link.close()
        self._process.kill()
        self._process.wait()


@contextmanager
def _adopting():
    """Meanwhile, a descendant that loses its parent becomes our child."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _fork(imports, argv, call):
    ends = call.p2cread, call.c2pwrite, call.errwrite
    fds = {target: target if fd == -1 else fd for target, fd in enumerate(ends)}
    fds |= {fd: fd for fd in call.pass_fds}
    environment = dict(call.env or os.environ)
    request = {
        "argv": argv,
        "fds": list(fds),
        "cwd": os.path.abspath(call.cwd or "."),  # noqa: PTH100
        "cores": list(os.sched_getaffinity(0)),
        "session": call.start_new_session,
        "environment": {key: environment.pop(key) for key in _OF_EACH_TEST if key in environment},
    }
    with _lock:
        if (key := (imports, frozenset(environment.items()))) not in _servers:
            _servers[key] = ForkServer(imports, environment)
        return _servers[key].fork(request, list(fds.values()))


class ForkingPopen(Popen):
    """A `Popen` that has a fork server start the commands in `_IMPORTS`."""

    def _execute_child(self, *given):
        execute = super()._execute_child
        call = SimpleNamespace(**inspect.signature(execute).bind(*given).arguments)
        words = () if call.shell else tuple(map(os.fspath, call.args))
        for flags, imports in _IMPORTS.items():
            fits = len(call.pass_fds) + 3 <= forkserver.MAX_DESCRIPTORS
            if fits and words[: len(flags) + 1] == (sys.executable, *flags):
                self.pid = _fork(imports, words[len(flags) :], call)
                self._child_created = True
                pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
                return self._close_pipe_fds(*(getattr(call, name) for name in pipes))
        return execute(*given)


class Forking:
    """A pytest plugin that puts `ForkingPopen` in place, also for a test's fixtures."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        with pytest.MonkeyPatch.context() as patch:
            if not item.get_closest_marker("fresh"):
                patch.setattr(subprocess, "Popen", ForkingPopen)
            return (yield)

    def pytest_unconfigure(self):
        for server in _servers.values():
            server.close()
