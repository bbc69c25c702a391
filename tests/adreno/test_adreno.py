"""`device: adreno`, on a real OpenCL driver under a layer that plays Qualcomm's."""

import subprocess
from pathlib import Path

import pytest

from stageline.pipeline import ConfigError
from tests.conftest import compiles, missing
from tests.support.models import assert_same, floats, reference
from tests.support.observe import metric, run_tests

pytestmark = pytest.mark.opencl

HERE = Path(__file__).parent
HEADERS = "#include <CL/cl_icd.h>\nint query = CL_DEVICE_EXTENSIONS_WITH_VERSION;"
TWO = "g (float[4,4] x) => (y) { a = MatMul(x, x)  y = Softmax(a) }"


@pytest.fixture
def layer(tmp_path, monkeypatch, unoptimized):
    """For the processes that start from now on. It has the name of Qualcomm's library."""
    if not compiles(HEADERS):
        missing("the layer needs g++ and the headers of OpenCL 3.0 (opencl-c-headers)")
    path = tmp_path / "libOpenCL_adreno.so.1"
    options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{path.name}"]
    subprocess.run(["g++", "-x", "c", *options, HERE / "layer.c", "-o", path], check=True)
    monkeypatch.setenv("OPENCL_LAYERS", str(path))


def test_recording_keeps_to_the_rules(layer):
    run_tests(HERE / "under_the_layer.py")


def test_a_pipeline_replays_recordings(layer, model, start):
    path = model(TWO)
    pipeline = start({"model": path, "devices": ["adreno"]})
    for seed in 1, 2, 1:
        request = {"x": floats(4, 4, seed=seed)}
        assert_same(pipeline.infer(request), reference(path, request))
    (stage,) = pipeline.describe()["stages"]
    assert (stage["device_name"], stage["replay"]) == ("QUALCOMM Adreno(TM)", "qcom_recording")
    assert metric(pipeline.metrics(), "stage_runs_total", mode="replay") == 3


def test_another_device_is_not_taken_for_an_adreno(model, start):
    with pytest.raises(ConfigError, match=r"no Adreno, only .*Qualcomm's OpenCL driver"):
        start({"model": model(TWO), "devices": ["adreno"]})
