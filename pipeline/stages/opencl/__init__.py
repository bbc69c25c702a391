"""The OpenCL back end, through PyOpenCL."""

from stageline.pipeline.stages.opencl.backend import load, probe

__all__ = ["load", "probe"]
