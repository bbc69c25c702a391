"""MiniLM on one GPU stage: the first and second start, and memory over a thousand shapes."""

import argparse
import gc
import os
import statistics
import tempfile
import time
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track
from rich.table import Table

from benchmarks import workloads
from benchmarks.direct import Direct
from stageline.pipeline.stages.gpu import tuner


class Watched(Direct):
    """Counts the modules that the stage compiles, and the bytes that it holds on the device."""

    def __init__(self, path: Path, device: str) -> None:
        super().__init__(path, device)
        self.compiled = 0
        driver = self.stage.gpu.driver
        self._compile, driver.compile = driver.compile, self.compile

    def compile(self, text: str) -> bytes:
        self.compiled += 1
        return self._compile(text)

    @property
    def held(self) -> int:
        """Found by looking at every block of the driver's type that is still referred to."""
        kind = type(self.stage.gpu.driver.allocate(1))
        blocks = {id(x): x for x in gc.get_referents(*gc.get_objects()) if isinstance(x, kind)}
        return sum(block.size for block in blocks.values())


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cuda, opencl or adreno")
    device = parser.parse_args().device
    _, path, request = workloads.minilm(128)
    races, fastest = [], tuner._fastest
    tuner._fastest = lambda trials: races.append(None) or fastest(trials)

    starts = Table("Start", "To the first result", "Modules compiled", "Races run")
    growth = Table("Shapes", "Host", "Device", "Modules compiled", "Median new shape")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for name in "first", "second":
            races.clear()
            started = time.monotonic()
            with closing(Watched(path, device)) as stage:
                stage(request)
            seconds = f"{time.monotonic() - started:.1f} s"
            starts.add_row(name, seconds, str(stage.compiled), str(len(races)))

        shapes = [(b, n) for b, n in product(range(1, 200), repeat=2) if b * n <= 190][:1000]
        times = []
        with closing(Watched(path, device)) as stage:
            for shape in track(np.random.default_rng(0).permutation(shapes), "Shapes"):
                started = time.monotonic()
                stage(dict.fromkeys(request, np.ones(shape, np.int64)))
                times.append(time.monotonic() - started)
                if len(times) % 250 == 0:
                    gc.collect()
                    sizes = (f"{size / 2**20:.0f} MiB" for size in (resident_bytes(), stage.held))
                    median = f"{statistics.median(times[-250:]) * 1e3:.0f} ms"
                    growth.add_row(str(len(times)), *sizes, str(stage.compiled), median)
    Console(width=120).print(
        starts, growth, f"The model's file has {path.stat().st_size >> 20} MiB"
    )


if __name__ == "__main__":
    main()
