import numpy as np

from stageline.pipeline.core.difference import TOLERANCE, tolerance_for, widened
from stageline.pipeline.core.plan import Device, Placement


def test_float16_gets_its_room_once():
    in_fp16 = widened(TOLERANCE, [Placement(Device("opencl"), [], precision="fp16")], float16=True)
    half = np.ones(1, np.float16)
    assert tolerance_for(half) == tolerance_for(half, in_fp16) == in_fp16 == 0.01
