from types import SimpleNamespace

import pytest

from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.values import parse_device
from stageline.pipeline.core.plan import Placement
from stageline.pipeline.planner.placing import Placed
from stageline.pipeline.stages.stage import DeviceInfo
from stageline.pipeline.tools.pools import DeviceSlot, find_pools


def pools(stages, devices):
    """Each as its devices and its takers, where all devices of one kind are alike."""

    def info(device):
        return DeviceInfo(**dict.fromkeys(DeviceInfo._fields, device.kind) | {"memory": 1})

    placed = []
    for stage in configure({"model": "m.onnx", "stages": stages}).line:
        own = stage.replicas if isinstance(stage.replicas, list) else stage.device[:1]
        placed.append(Placed(stage, [Placement(each, []) for each in own], [*map(info, own)]))
    slots = [DeviceSlot(parse_device(each)) for each in devices.split()]
    return {
        " ".join(map(str, pool.devices)): "".join(each.config.name[-1] for each in pool.takers)
        for pool in find_pools(placed, slots, SimpleNamespace(info=info))
    }


@pytest.mark.parametrize(
    ("stages", "devices", "expected"),
    [
        ([{}], "cuda:0 cuda:1 cpu", {"cuda:0 cuda:1": "0", "cpu": "0"}),
        ([{"device": "cuda:1"}, {}], "cuda:0 cuda:1", {"cuda:0": "1", "cuda:1": "01"}),
        ([{"device": "opencl"}, {}], "cpu", {"opencl:0": "0", "cpu": "1"}),
        ([{"threads": 2}, {"threads": None}], "cuda cpu", {"cuda:0": "1", "cpu": "01"}),
        ([{}, {}, {}], "cpu", {"cpu cpu cpu": "012"}),
        ([{"replicas": ["cuda", "cpu"]}, {}], "cpu", {"cuda:0 cpu": "0", "cpu": "1"}),
    ],
)
def test_each_stage_gets_a_slot_that_its_keys_allow(stages, devices, expected):
    assert pools(stages, devices) == expected
