"""Which of the listed devices each stage may get, given the keys that are written for it."""

from collections.abc import Sequence
from typing import NamedTuple

from stageline.pipeline.config.keys import StageConfig
from stageline.pipeline.core.backends import BACKENDS
from stageline.pipeline.core.plan import CPU, Device
from stageline.pipeline.planner.devices import Machines
from stageline.pipeline.planner.placing import Placed, memory_share
from stageline.pipeline.tools.overheads import count_cores

MAX_DEVICES = 16

_DEFAULT_CPUS = 8
# A stage with any other key cannot be cut further, or cannot go to another device.
_DIVISIBLE = {"name", "inputs", "timeout", "capture", "strict", "memory"}
_MOVABLE = _DIVISIBLE | {"model", "until", "replicas", "batching", "host"}


class DeviceSlot(NamedTuple):
    """One entry of the list of devices: room for one worker there."""

    device: Device
    memory: int | None = None


class Pool(NamedTuple):
    """Slots that are interchangeable."""

    devices: tuple[Device, ...]
    memory: float  # of each
    takers: Sequence[Placed]  # the stages that may have them


def default_devices() -> list[Device]:
    """This machine's cores, and its GPUs of one kind, since a GPU may show under several."""
    machines, gpus = Machines(), list[Device]()
    for kind in sorted(BACKENDS, key=lambda kind: kind == "opencl"):
        if BACKENDS[kind].is_gpu and not gpus:
            gpus = [Device(kind, i) for i in range(len(machines.survey(kind, None).devices))]
    return [*gpus, *[CPU] * min(count_cores(), _DEFAULT_CPUS)][:MAX_DEVICES]


def is_divisible(stages: Sequence[Placed]) -> bool:
    """Whether a model that has these stages may be given more."""
    return len(stages) == 1 and _written(stages[0]) <= _DIVISIBLE


def has_fixed_replicas(stage: StageConfig) -> bool:
    """Replicas would split the stage's `cores`, and so change what those say."""
    return bool(stage.cores) or "replicas" in stage.model_fields_set


def find_pools(
    stages: Sequence[Placed], slots: Sequence[DeviceSlot], machines: Machines
) -> list[Pool]:
    """For stages that run in a line. Slots are added until each stage can have one."""
    listed, pools = [slot.device for slot in slots], []
    for stage in filter(_is_spread, stages):
        own = tuple(replica.device for replica in stage.replicas)
        pools.append(Pool(own, stage.memory, [stage]))
    choices = [(stage, _choices(stage, listed)) for stage in stages if not _is_spread(stage)]
    limits, every, free = dict(slots), list(slots), list(listed)
    for _, own in sorted(choices, key=lambda each: len(each[1])):
        if not any(device in free for device in own):
            every += [DeviceSlot(device, limits.get(device)) for device in own]
            free += own
        free.remove(next(device for device in own if device in free))

    alike: dict[tuple[float, tuple[bool, ...], object], list[Device]] = {}
    for device, limit in every:
        info, takes = machines.info(device), tuple(device in own for _, own in choices)
        memory = limit or memory_share(device, info, [slot.device for slot in every])
        alike.setdefault((memory, takes, (info, device.site)), []).append(device)
    for (memory, takes, _), devices in alike.items():
        if takers := [stage for (stage, _), may in zip(choices, takes, strict=True) if may]:
            pools.append(Pool(tuple(devices), memory, takers))
    return pools


def _written(stage: Placed) -> set[str]:
    """A key with no value counts as left out."""
    return {key for key in stage.config.model_fields_set if getattr(stage.config, key) is not None}


def _is_spread(stage: Placed) -> bool:
    return isinstance(stage.config.replicas, list)


def _choices(stage: Placed, listed: Sequence[Device]) -> tuple[Device, ...]:
    own = stage.replicas[0].device
    if not _written(stage) <= _MOVABLE:
        return (own,)
    within = (each for each in listed if not own.site or each.site == own.site)
    return tuple(dict.fromkeys(within)) or (own,)
