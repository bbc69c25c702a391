"""Makes this process see a machine that has no network, and has never downloaded anything.

It tries out a bundle's Python for honest mistakes, and is no sandbox.
"""

import errno
import gc
import os
import socket
import sys
import tempfile
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from stageline.pipeline.core.plan import Part
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.stages import python

_online = False


def go_offline(empty: Path) -> None:
    """This lasts, so only a probe may call it. `empty` stands in for every cache folder."""
    for name in [*os.environ]:
        if "CACHE" in name or name in ("HF_HOME", "TORCH_HOME", "XDG_DATA_HOME"):
            del os.environ[name]
    # Hugging Face's library would otherwise retry for a while before it gives up.
    os.environ.update(HOME=str(empty), TMPDIR=str(empty), HF_HUB_OFFLINE="1")
    tempfile.tempdir = None
    os.chdir(empty)
    sys.addaudithook(_refuse_connections)


def calls_a_service(part: Part, feeds: Arrays) -> bool:
    """Whether a function that fails offline needs the network for every call, and not to start.

    Call this after `go_offline`. The function gets the network for one call. If it then does
    without, that call was a download.
    """
    global _online
    try:
        python.prepare(part)
        _online = True
        python.call(part, deepcopy(feeds))
    except Exception:
        return False
    _online = False
    # A client that keeps its connection open would seem to need no network.
    for each in gc.get_objects():
        if issubclass(type(each), socket.socket) and each.family != socket.AF_UNIX:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
    with suppress(Exception):
        python.call(part, feeds)
        return False
    return True


def _refuse_connections(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and not _online and arguments[0].family != socket.AF_UNIX:
        raise OSError(errno.ENETUNREACH, f"there is no network to reach {arguments[1][0]}")
