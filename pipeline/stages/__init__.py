"""The back ends. Each imports its vendor's library, so none is imported before it is chosen."""

from importlib import import_module
from typing import cast

from stageline.pipeline.stages.stage import Backend
from stageline.proto.errors import ConfigError

# What to install, for each kind of device.
KINDS = {
    "cpu": "onnxruntime",
    "cuda": "Stageline's `cuda12` or `cuda13` extra, whichever matches `nvidia-smi`",
    "opencl": "Stageline's `opencl` extra",
    "adreno": "Stageline's `opencl` extra",
}


def backend(kind: str) -> Backend:
    try:
        return cast(Backend, import_module(f"{__name__}.{kind}"))
    except ImportError as error:
        raise ConfigError(f"{str(error).strip().splitlines()[0]}; install {KINDS[kind]}") from error
