"""The process that runs one stage, the memory that it shares, and how another process drives it."""

import sys

from stageline.common.errors import ConfigError

if sys.platform != "linux":
    raise ConfigError("pipelines run only on Linux; serve one there, and call it with a Client")
