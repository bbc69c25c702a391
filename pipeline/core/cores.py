"""Which cores each stage runs on, and with how many threads."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import CPU, Placement


@dataclass(frozen=True)
class Demand:
    """What one stage asks of a machine's cores."""

    stage: str
    needs_cores: Sequence[bool]  # of its own, for each replica
    cores: Sequence[int] | None = None
    threads: int | None = None


@dataclass(frozen=True)
class Share:
    """The cores that one worker may run on, and its number of threads."""

    cores: list[int]
    threads: int


def share_cores(
    demands: Sequence[Demand], usable: Sequence[int], quota: float
) -> list[list[Share]]:
    """By stage and replica. Stages get the cores they name, and the others share the rest.

    Those split the threads, but are not pinned: other programs may want the very cores that they
    would pick. `quota` is how many threads can run at full speed at once.
    """
    for demand in demands:
        if outside := sorted(set(demand.cores or ()) - set(usable)):
            raise ConfigError(
                f"stage {demand.stage!r}: core {outside[0]} is not available to this process; "
                f"choose `cores` from {list(usable)}"
            )
    named = {core for demand in demands if any(demand.needs_cores) for core in demand.cores or ()}
    left = [core for core in usable if core not in named] or list(usable)
    sharing = sum(sum(demand.needs_cores) for demand in demands if not demand.cores)
    split = _split(left, sharing, min(1.0, quota / len(usable)))
    common = (Share(left, share.threads) for share in split)

    shares = []
    for demand in demands:
        cores = list(demand.cores or usable)
        named_split = iter(_split(cores, sum(demand.needs_cores), min(1.0, quota / len(cores))))
        supply = named_split if demand.cores else common
        own = [next(supply) if needs else Share(cores, 1) for needs in demand.needs_cores]
        shares.append([Share(share.cores, demand.threads or share.threads) for share in own])
    return shares


def _split(cores: list[int], ways: int, allowed: float) -> list[Share]:
    """With less than a core each, they all float over the cores, with one thread each."""
    if ways > len(cores):
        return [Share(cores, 1)] * ways
    parts = (cores[i * len(cores) // ways : (i + 1) * len(cores) // ways] for i in range(ways))
    return [Share(part, max(1, int(round(len(part) * allowed, 6)))) for part in parts]


def any_cpu() -> Placement:
    """For a plain run of ONNX Runtime, whose speed does not matter."""
    return Placement(CPU, usable_cores(), capture=False)


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def thread_quota(root: Path = Path("/")) -> float:
    """The CPU quota, but no more than the physical cores, whose hyperthreads share their units."""
    physical = set[str | int]()
    for core in usable_cores():
        siblings = root / f"sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"
        physical.add(siblings.read_text() if siblings.exists() else core)
    return min(cpu_quota(root), len(physical))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit on CPU time, in cores, of this process's cgroup and those above it."""
    quotas = [math.inf]
    for folder in cgroups("cpu", root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError, ZeroDivisionError):  # an unusable file sets no quota
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period))
    return min(quota for quota in quotas if quota > 0)


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's cgroup and those above it, of either version."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in [own, *own.parents])
