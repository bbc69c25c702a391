"""Run by `make drivers`. cuDNN builds plans for a GPU that is only described, and runs none."""

import json
from types import SimpleNamespace

import cudnn
import pytest

from stageline.pipeline.kernels.program import LibraryCall, Target, first_candidate
from stageline.pipeline.stages.cuda.cudnn import Cudnn
from stageline.pipeline.stages.gpu.driver import Region
from tests.pipeline.kernels.cases import case, lower
from tests.pipeline.kernels.catalogue import CASES

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerSM": 2048,
    "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "reservedSharedMemoryPerBlock": 1 << 10,
    "oversizedSharedMemoryPerBlock": 0,
    "l2CacheSize": 50 << 20,
    "totalGlobalMem": 80 << 30,
    "memoryBusWidth": 5120,
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
}


def convolution(images, size, channels, filters, window, stride):
    settings = f"pads={[window // 2] * 4}, strides={[stride] * 2}"
    weights = filters, channels, window, window
    return case(f"Conv<{settings}>(x, w)", x=(images, channels, size, size), w=weights)


RESNET = [
    convolution(images, *layer)
    for images in (1, 32)
    for layer in [
        (224, 3, 64, 7, 2),
        (56, 64, 64, 3, 1),
        (56, 128, 128, 3, 2),
        (56, 256, 512, 1, 2),
        (14, 256, 256, 3, 1),
        (7, 512, 512, 3, 1),
    ]
]


@pytest.fixture(autouse=True)
def described(monkeypatch):
    graph = cudnn.pygraph

    def without_a_handle(*, handle, **types):
        device = cudnn.create_device_properties(json.dumps(H100))
        return graph(device_property=device, sm_version=90, **types)

    monkeypatch.setattr(cudnn, "pygraph", without_a_handle)
    monkeypatch.setattr(cudnn, "create_handle", lambda: None)
    monkeypatch.setattr(cudnn, "set_stream", lambda *, handle, stream: None)


def by_library(task):
    return task.candidates["library"]() if "library" in task.candidates else first_candidate(task)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_cudnn_has_a_plan_for_each_convolution(precision, tmp_path):
    target = Target(half=precision == "fp16", libraries=["convolutions"], choose=by_library)
    library = Cudnn(
        SimpleNamespace(pointer=0), Region(SimpleNamespace(ptr=0), 0, 32 << 20), precision
    )
    cases = [*RESNET, *(each for each in CASES if "Conv" in each.name)]
    launches = [work for each in cases for work in lower(each, tmp_path, target).launches]
    products = [work.product for work in launches if isinstance(work, LibraryCall)]
    assert len(products) > len(RESNET)
    for product in products:
        assert callable(library.bind(product, 0, 0, 0))
