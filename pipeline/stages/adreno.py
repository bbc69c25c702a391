"""The Adreno back end: OpenCL, on Qualcomm's GPUs only."""

from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.opencl import backend as opencl
from stageline.pipeline.stages.opencl.extension import Device
from stageline.pipeline.stages.segments import SegmentedStage
from stageline.pipeline.stages.stage import DeviceInfo


def probe() -> list[DeviceInfo]:
    return [opencl.describe(device) for device in _list_devices()]


def load(part: Part, placement: Placement) -> SegmentedStage:
    return SegmentedStage(
        part, placement, opencl.OpenClDriver(_list_devices()[placement.device.index])
    )


def _list_devices() -> list[Device]:
    devices = opencl.list_devices()
    if adrenos := [device for device in devices if opencl.is_adreno(device)]:
        return adrenos
    found = ", ".join(device.name.strip() for device in devices)
    raise ConfigError(f"OpenCL offers no Adreno, only {found}; install Qualcomm's OpenCL driver")
