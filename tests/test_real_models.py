"""Pretrained models behind `stageline serve`, against unsplit ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from examples import resnet
from tests.support.models import assert_same, floats, reference
from tests.support.observe import metric
from tests.support.serving import write_config

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

pytestmark = pytest.mark.usefixtures("shared_cache")

# Between them, the two orders put every node on the device.
both_orders = pytest.mark.parametrize(
    "devices", [["cpu", "opencl"], ["opencl", "cpu"]], ids="-".join
)


def check(server, path, requests):
    client = server.client()
    for request, result in zip(requests, client.stream(requests), strict=True):
        assert_same(result, reference(path, request), 1e-4)
    scraped = server.metrics()
    for stage in client.describe()["stages"]:
        labels = {"stage": stage["name"], "device": stage["device"], "phase": "compute"}
        assert stage["cpu_nodes"] == 0
        assert metric(scraped, "stage_runs_total", stage=stage["name"], mode="replay") >= 2
        assert metric(scraped, "stage_seconds_count", **labels) == len(requests)
        assert metric(scraped, "stage_seconds_sum", **labels) > 0


def resnet_file(hub, folder, depth):
    weights = load_file(hub(f"hf://timm/resnet{depth}.a1_in1k/model.safetensors"))
    onnx.save(resnet.build(weights), folder / "resnet.onnx")
    return folder / "resnet.onnx"


@pytest.mark.opencl
@both_orders
def test_resnet18(serve, hub, tmp_path, devices):
    path = resnet_file(hub, tmp_path, 18)
    stages = [{"device": devices[0], "until": "layer2.1"}, {"device": devices[1]}]
    requests = [{"data": floats(n, 3, 224, 224, seed=i)} for i, n in enumerate([1, 2, 1, 2])]
    check(serve({"model": str(path), "stages": stages}), path, requests)


def test_resnet50_in_three_measured_stages(serve, hub, tmp_path):
    path = resnet_file(hub, tmp_path, 50)
    requests = [{"data": floats(1, 3, 224, 224, seed=seed)} for seed in range(2)]
    check(serve({"model": str(path), "devices": ["cpu"] * 3}), path, requests)


def sentences(batch, length, seed):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    return {
        "input_ids": random.integers(1000, 30000, (batch, length)) * mask,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


@pytest.mark.opencl
@both_orders
def test_minilm(serve, hub, devices):
    path = hub(MINILM)
    shapes = [(1, 128), (3, 17), (1, 1), (3, 17), (1, 128)]
    requests = [sentences(*shape, seed) for seed, shape in enumerate(shapes)]
    half = "/encoder/layer.2/output/LayerNorm/Add_1_output_0"
    stages = [{"device": devices[0], "until": half}, {"device": devices[1]}]
    check(serve({"model": MINILM, "stages": stages}), path, requests)


@pytest.mark.opencl
def test_minilm_in_int8_runs_wholly_on_the_device_and_verifies(command, hub, tmp_path):
    path = hub(MINILM.replace("model.onnx", "model_quantized.onnx"))
    np.savez(tmp_path / "sample.npz", **sentences(3, 17, seed=0))
    config = {"model": str(path), "stages": [{"device": "opencl", "strict": True}]}
    flags = "--sample", tmp_path / "sample.npz", "--json"
    report = json.loads(command("verify", write_config(tmp_path, config), *flags).stdout)
    assert report["passed"]
    assert [each["tolerance"] for each in report["tensors"]] == [1e-4, 1e-4, 5e-2]
