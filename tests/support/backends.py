"""One stage, loaded in the test's own process, on each back end."""

import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from stageline.pipeline.core.plan import Device, Part, Placement
from stageline.pipeline.kernels.codegen import dialects
from stageline.pipeline.kernels.codegen.tiles import GPU_TILES, SERIAL_TILES
from stageline.pipeline.stages import import_backend

STANDIN = str(Path(__file__).with_name("standin"))

GPU_KINDS = [
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("cuda-standin", marks=pytest.mark.standin),
]

_SWAPPED = "cupy.", "cuda.", "cudnn.", "stageline.pipeline.stages.cuda."
_standins = {}


def _take_out():
    names = [name for name in sys.modules if f"{name}.".startswith(_SWAPPED)]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def on_the_standin():
    """A second copy of the CUDA back end, so that the real CuPy stays usable beside it."""
    real = _take_out()
    sys.modules.update(_standins)
    try:
        with mock.patch("sys.path", [STANDIN, *sys.path]):
            yield import_module("stageline.pipeline.stages.cuda")
    finally:
        _standins.update(_take_out())
        sys.modules.update(real)


def standin(name):
    """A module of the stand-in, for a test to put a fault into."""
    with on_the_standin():
        return import_module(name)


def treat_opencl_as(kind, monkeypatch):
    """Has OpenCL stages use the kernels for a "cpu" or a "gpu". Returns their tiles."""
    from stageline.pipeline.stages.opencl.backend import OpenClDriver

    start, serial = OpenClDriver.__init__, kind == "cpu"

    def as_that_kind(driver, device):
        start(driver, device)
        driver.serial = serial
        driver.prelude = dialects.OPENCL_SERIAL if serial else dialects.OPENCL

    monkeypatch.setattr(OpenClDriver, "__init__", as_that_kind)
    return SERIAL_TILES if serial else GPU_TILES


class Loaded:
    """A stage in this process, and the `Outputs` that it writes to. Call it with its feeds."""

    def __init__(self, kind, path, ops=(), **settings):
        graph = onnx.load(path, load_external_data=False).graph
        self.inputs = [value.name for value in graph.input]
        part = Part(str(path), self.inputs, [value.name for value in graph.output], ops=ops)
        placement = Placement(Device(kind.removesuffix("-standin")), cores=[], **settings)
        if kind == "cuda-standin":
            with on_the_standin() as cuda:
                self.stage = cuda.load(part, placement)
        else:
            self.stage = import_backend(kind).load(part, placement)
        self.modes = []

    def __call__(self, feeds):
        self.modes.append(self.stage.run([feeds[name] for name in self.inputs], self).mode)
        return self._outputs

    @property
    def gpu(self):
        return self.stage.gpu

    def reserve(self, layouts):
        self._outputs = [np.full(shape, 77, dtype) for dtype, shape in layouts]
        return self._outputs

    def write(self, arrays):
        self._outputs = list(arrays)

    def close(self):
        self.stage.close()
