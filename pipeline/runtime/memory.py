"""Whether a new instance fits beside the one that is serving."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stageline.pipeline.core.cores import cgroups
from stageline.pipeline.core.plan import Cluster, Plan, StagePlan
from stageline.pipeline.planner.placing import weight_bytes

_WORKING = 2  # what a stage takes at most while it loads, as a multiple of its weights


def fits_beside(plan: Plan, pids: Iterable[int]) -> bool:
    """`pids` are the old instance's workers on this machine. The new ones may take as much."""
    weights = sum(weight_bytes(each) * len(each.replicas) for each in plan.stages if not each.site)
    needed = max(sum(map(_peak, pids)), _WORKING * weights)
    return all(map(_device_has_room, plan.stages)) and needed < _available()


def may_be_exclusive(stage: StagePlan) -> bool:
    """Whether only an attempt can tell. Users' code may hold a port, and a GPU may have filled."""
    on_gpu = any(replica.has_driver for replica in stage.replicas)
    return bool(on_gpu or stage.site or stage.part.function or stage.part.ops)


def _device_has_room(stage: StagePlan) -> bool:
    """A cluster's resources stay booked for the first instance."""
    fits = 2 * _WORKING * weight_bytes(stage) <= stage.memory
    return fits and not isinstance(stage.site, Cluster)


def _peak(pid: int) -> int:
    status = f"/proc/{pid}/status"
    return _proc_bytes(status, "VmHWM") or _proc_bytes(status, "VmRSS")


def _available() -> int:
    available = _proc_bytes("/proc/meminfo", "MemAvailable")
    for folder in cgroups("memory"):
        for names in ("max", "current"), ("limit_in_bytes", "usage_in_bytes"):
            with suppress(OSError, ValueError):  # there is no such limit
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                available = min(available, limit - used)
    return available


def _proc_bytes(path: str, key: str) -> int:
    """A size from a file in /proc, which gives it in kB. It is 0 if it cannot be read."""
    with suppress(OSError):
        if found := re.search(rf"^{key}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE):
            return int(found[1]) << 10
    return 0
