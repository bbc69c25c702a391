"""Makes this process see a machine that has no network, and has never downloaded anything.

It tries out a bundle's Python for honest mistakes, and is no sandbox.
"""

import errno
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any


def go_offline(empty: Path) -> None:
    """For good, so only a probe may call it. `empty` stands in for every folder that may cache."""
    for name in [*os.environ]:
        if "CACHE" in name or name in ("HF_HOME", "TORCH_HOME", "XDG_DATA_HOME"):
            del os.environ[name]
    # Hugging Face's library would otherwise retry for a while before it gives up.
    os.environ.update(HOME=str(empty), TMPDIR=str(empty), HF_HUB_OFFLINE="1")
    tempfile.tempdir = None
    os.chdir(empty)
    sys.addaudithook(_refuse_connections)


def _refuse_connections(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
        raise OSError(errno.ENETUNREACH, f"there is no network to reach {arguments[1][0]}")
