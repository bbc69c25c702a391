"""Every operator, built by another compiler than PoCL's. OCL_ICD_VENDORS names its library.

`make drivers` runs all of this, and test_drivers.py a part.
"""

import os
import re

import pyopencl as cl
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.stages.opencl import backend
from tests.pipeline.kernels.cases import loads, node_tests, run_every_tile, run_together
from tests.pipeline.kernels.catalogue import CASES, FUSED
from tests.support.backends import treat_opencl_as

os.environ |= {"RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1"}


@pytest.fixture(params=["gpu", "cpu"], autouse=True)
def tiles(request, monkeypatch):
    """Both drivers' devices are CPUs, which would never get the kernels for a GPU."""
    (platform,) = cl.get_platforms()
    assert platform.name in ("Intel(R) OpenCL", "rusticl")
    if platform.name == "rusticl":
        if request.param == "cpu":
            pytest.skip("llvmpipe ends a thread's loops after 65,535 turns")
        with pytest.raises(ConfigError, match="no OpenCL driver offers a device"):
            backend.list_devices()
        monkeypatch.setattr(backend, "list_devices", platform.get_devices)
    return treat_opencl_as(request.param, monkeypatch)


def test_a_few_kernels_of_each_kind(tmp_path):
    few = [each for each in CASES if re.search(r"Gather|ReduceL1|TopK<axis=1|Cast", each.name)]
    assert run_together("opencl", [*few, FUSED[2][1], FUSED[-4][1]], tmp_path) == ({}, {})


def test_the_catalogue(tmp_path):
    assert run_together("opencl", CASES, tmp_path) == ({}, {})


def test_onnx_node_tests(tmp_path):
    cases = [each for each in node_tests() if "training_dropout" not in each.name and loads(each)]
    assert run_together("opencl", cases, tmp_path)[0] == {}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_tile(tiles, precision, tmp_path):
    assert run_every_tile(tiles, tmp_path, precision) == ({}, {})
