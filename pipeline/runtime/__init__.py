"""Carries requests through a Plan: one worker process for each stage, tensors in shared memory."""

import sys

from stageline.proto.errors import ConfigError

if sys.platform != "linux":
    raise ConfigError("pipelines run only on Linux; serve one there, and call it with a Client")
