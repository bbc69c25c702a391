"""ResNet-18 through `build`, and back to life in each way, with its source gone."""

import numpy as np
import onnx
import pytest

from examples import resnet
from tests.support.models import assert_same, floats, reference
from tests.support.serving import build, write_config


def random_weights():
    """A machine with a GPU may have no network to fetch the trained ones."""
    random, shapes, channels = np.random.default_rng(0), {"conv1": (64, 3, 7, 7)}, 64
    for layer, block in np.ndindex(4, 2):
        name, width = f"layer{layer + 1}.{block}", 64 << layer
        shapes |= {f"{name}.conv1": (width, channels, 3, 3), f"{name}.conv2": (width, width, 3, 3)}
        if width != channels:
            shapes[f"{name}.downsample.0"] = width, channels, 1, 1
        channels = width
    weights = {"fc.weight": floats(1000, 512) / 20, "fc.bias": floats(1000)}
    for name, shape in shapes.items():
        norm = name.replace("conv", "bn").replace("sample.0", "sample.1")
        weights[f"{name}.weight"] = floats(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)
        for key in "weight", "bias", "running_mean", "running_var":
            weights[f"{norm}.{key}"] = random.random(shape[0], np.float32) + 0.5
    return weights


@pytest.mark.parametrize(
    ("device", "tolerance"),
    [
        ("cpu", 1e-5),
        pytest.param("opencl", 1e-4, marks=pytest.mark.opencl),
        pytest.param("cuda", 1e-4, marks=pytest.mark.gpu),
    ],
)
def test_it_gives_the_same(start, serve_worker, tmp_path, device, tolerance):
    side = 64 if device == "opencl" else 224  # that may be a CPU, on which tuning is slow
    model = resnet.build(random_weights())
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = side
    onnx.save(model, path := tmp_path / "resnet18.onnx")
    request = {"data": floats(1, 3, side, side)}
    expected, folder = reference(path, request), path.parent
    stages = [{"until": "layer2.1"}, {"device": device}]
    config = {"model": str(path), "stages": stages, "shapes": {"data": [1, 3, side, side]}}
    whole = build(write_config(folder, config), folder / "whole.stageline")
    path.unlink()
    bare = build(whole, folder / "bare.stageline", "--no-weights")
    assert bare.stat().st_size < whole.stat().st_size / 20
    weights = bare.with_suffix(".safetensors").rename(folder / "weights.safetensors")
    remote = serve_worker().hosting({"model": whole, "stages": [{}, {}]}, 1)
    for source in whole, {"model": bare, "weights": weights}, remote:
        with start(source) as pipeline:
            assert pipeline.describe()["stages"][1]["device"].startswith(device)
            assert_same(pipeline.infer(request), expected, tolerance)
