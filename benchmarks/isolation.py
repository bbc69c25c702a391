"""A network namespace with only loopback, so that nothing measured can reach or be reached."""

import os
import subprocess
import sys
from collections.abc import Callable


def isolate(prepare: Callable[[], object] = lambda: None) -> None:
    """Call `prepare` while there is a network, and start this program again without one."""
    if "STAGELINE_ISOLATED" not in os.environ:
        prepare()
        os.environ |= {"STAGELINE_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
