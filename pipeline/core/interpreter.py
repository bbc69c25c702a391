"""Fresh Python interpreters: the only processes that open a device.

They are never forked copies, since gRPC, CUDA and OpenCL do not survive a fork, and they never
import the user's script, which therefore needs no `__main__` guard.
"""

import os
import signal
import subprocess
import sys
from typing import Any

_STDERR = 2


def start_module(
    module: str, *arguments: object, threads: int = 1, **options: Any
) -> "subprocess.Popen[bytes]":
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": str(threads),  # or NumPy starts a thread for every core
    }
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    # In a session of its own, the child does not get the terminal's Ctrl-C. And what a driver
    # prints must not end up in our output.
    return subprocess.Popen(
        command, env=environment, start_new_session=True, stdout=_STDERR, **options
    )


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
