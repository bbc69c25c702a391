"""The CUDA back end, through CuPy."""

from stageline.pipeline.stages.cuda.backend import load, probe

__all__ = ["load", "probe"]
