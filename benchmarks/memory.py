"""The memory that a model of 1 GiB takes: while it is cut, in the front process, and in workers."""

import multiprocessing
import re
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.rounds import use_two_cores
from benchmarks.workloads import Workload, mlp
from stageline.pipeline import Pipeline
from stageline.pipeline.core import cache
from stageline.pipeline.tools.trial import resident_bytes


def status(pid: object, field: str) -> int:
    with suppress(OSError, TypeError):  # it has ended
        return 1024 * int(
            re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        )
    return 0


def measuring_processes() -> list[str]:
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            for pid in (task / "children").read_text().split():
                found += [pid] * (b"pipeline.probe" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def measure(workload: Workload, stages: list[dict], folder: Path) -> tuple[int, int, int]:
    """In a process of its own: its peak with that of its measuring child, itself, its workers."""
    cache.home = folder
    child_peak, started = 0, threading.Event()

    def watch() -> None:
        nonlocal child_peak
        while not started.wait(0.02):
            child_peak = max([child_peak, *(status(pid, "VmHWM") for pid in measuring_processes())])

    threading.Thread(target=watch, daemon=True).start()
    with Pipeline.from_config({"model": workload.path, "stages": stages}) as pipeline:
        started.set()
        list(pipeline.stream([workload.request] * 8))
        return (
            status("self", "VmHWM") + child_peak,
            status("self", "VmRSS"),
            resident_bytes(pid for stage in pipeline.describe()["stages"] for pid in stage["pids"]),
        )


def main() -> None:
    use_two_cores()
    layouts = {"Two stages": [{}, {}], "Two replicas": [{"replicas": 2}]}
    table = Table("Layout", "Peak while cutting", "Front process", "Workers")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        workload = fresh.submit(mlp, 64, 2048, Path(name)).result()
        size, workers = workload.path.stat().st_size, []
        for layout, stages in layouts.items():
            figures = fresh.submit(measure, workload, stages, Path(name)).result()
            table.add_row(layout, *(f"{n / 2**20:,.0f} MiB, {n / size:.2f}x" for n in figures))
            workers.append(figures[-1])
    table.caption = f"Against a file of {size / 2**20:,.0f} MiB. The stages' workers take "
    table.caption += f"{workers[0] / workers[1]:.2f}x of the replicas'."
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
