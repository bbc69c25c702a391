"""The table of back ends: all that the rest of Stageline knows of one without importing it.

Each key is a kind of device in the configuration, and a module of `pipeline.stages`.
"""

from dataclasses import dataclass
from typing import Literal

from stageline.common.errors import extra

Precision = Literal["fp32", "tf32", "fp16", "bf16"]


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A way to run stages on one kind of device."""

    precisions: tuple[Precision, ...]  # a particular device may still lack one, and says so
    install: str  # the advice for when its module cannot be imported
    is_gpu: bool = False  # its devices are numbered, and have a driver and memory of their own
    needs_cores: bool = False  # its workers compute on `threads` threads, and so share out cores
    ray_gpus: int = 0  # each worker needs so many; Ray hands out only some vendors' GPUs


BACKENDS = {
    "cpu": Backend(precisions=("fp32", "bf16"), install="onnxruntime", needs_cores=True),
    "cuda": Backend(
        precisions=("fp32", "tf32", "fp16"),
        install=f"{extra('cuda13')}, or `cuda12` for a driver before 580 or a GPU before Turing",
        is_gpu=True,
        ray_gpus=1,
    ),
    "opencl": Backend(precisions=("fp32", "fp16"), install=extra("opencl"), is_gpu=True),
    "adreno": Backend(precisions=("fp32", "fp16"), install=extra("opencl"), is_gpu=True),
}
