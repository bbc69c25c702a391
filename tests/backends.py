"""One stage, loaded in the test's own process, on each back end."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from stageline.pipeline.plan import Device, Part, Placement
from stageline.pipeline.stages import backend

STANDIN = str(Path(__file__).with_name("standin"))

GPU_KINDS = [
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("cuda-standin", marks=pytest.mark.standin),
]


@cache
def _cuda_on_the_standin():
    """A second copy of the module, so that the real CuPy stays usable beside it."""
    backend("cpu"), importlib.import_module("stageline.pipeline.stages.device")
    spec = importlib.util.find_spec("stageline.pipeline.stages.cuda")
    spec = importlib.util.spec_from_file_location("cuda_on_the_standin", spec.origin)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules), mock.patch("sys.path", [STANDIN, *sys.path]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "cupy"]:
            del sys.modules[name]
        spec.loader.exec_module(module)
    return module


class Loaded:
    def __init__(self, kind, path, capture=True):
        graph = onnx.load(path).graph
        self.inputs = [value.name for value in graph.input]
        part = Part(str(path), self.inputs, [value.name for value in graph.output])
        module = _cuda_on_the_standin() if kind == "cuda-standin" else backend(kind)
        self.stage = module.load(part, Placement(Device(kind), cores=[], capture=capture))
        self.modes = []

    def __call__(self, feeds):
        self.modes.append(self.stage.run([feeds[name] for name in self.inputs], self).mode)
        return self._outputs

    def reserve(self, layouts):
        self._outputs = [np.full(shape, 77, dtype) for dtype, shape in layouts]
        return self._outputs

    def write(self, arrays):
        self._outputs = list(arrays)

    def close(self):
        self.stage.close()
