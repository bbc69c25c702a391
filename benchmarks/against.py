"""This tree against earlier commits, on the work of `make bench`. Each has processes of its own."""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.isolation import isolate
from benchmarks.plain import right_answer
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import SHAPES, Workload, chain, chain_config, resnet
from examples.resnet import pretrained

ROOT, OURS = Path(__file__).parents[1], "this tree"
WORK = *SHAPES, "resnet"
STARTS = 6  # one start of a tree can be a few percent quicker than the next, for as long as it runs
WAYS = "in one program", "over gRPC"


def _check_out(commit: str | None, folder: Path) -> Path:
    """Gives the folder from which that commit, or else this tree, is imported as `stageline`."""
    package = (parent := Path(tempfile.mkdtemp(dir=folder))) / "stageline"
    if commit is None:
        package.symlink_to(ROOT)
        return parent
    package.mkdir()
    archive = subprocess.run(
        ["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=package, check=True)
    return parent


@contextmanager
def _contender(source: Path, job: tuple) -> Iterator[Callable[[float], tuple[float, float]]]:
    """Gives what measures it for so many seconds: its rate, and then its latency."""
    command = [sys.executable, "-m", "benchmarks.contender"]
    environment = os.environ | {"PYTHONPATH": str(source), "XDG_CACHE_HOME": f"{source}/cache"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def ask(message: object) -> tuple[float, float]:
        pickle.dump(message, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        ask(job)
        yield ask


def compare(
    workload: Workload,
    config: dict,
    way: str,
    sources: dict[str, Path],
    rounds: int,
    seconds: float,
) -> None:
    job = config, way == WAYS[1], workload.request, right_answer(workload)
    figures: dict[str, list] = {name: [] for name in sources}
    for _ in range(STARTS):
        with ExitStack() as stack:
            asks = {n: stack.enter_context(_contender(each, job)) for n, each in sources.items()}
            turns = {name: partial(ask, seconds) for name, ask in asks.items()}
            for name, own in interleave(turns, rounds).items():
                figures[name] += own
    rates, latencies = zip(*figures.pop(OURS), strict=True)
    medians = f"{statistics.median(rates):,.0f}/s, {statistics.median(latencies) * 1000:.2f} ms"
    print(f"{workload.name}, {way}: {medians}")
    for name, own in figures.items():
        their_rates, their_latencies = zip(*own, strict=True)
        ratios = f"rate {ratio(rates, their_rates)}, latency {ratio(latencies, their_latencies)}"
        print(f"  over {name}: {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--rounds", type=int, default=6, help="after each start")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure in a round")
    options = parser.parse_args()
    use_two_cores()
    isolate(lambda: "resnet" in options.work and pretrained(18))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sources = {each or OURS: _check_out(each, folder) for each in [None, *options.commits]}
        for work in options.work:
            if work in SHAPES:
                workload, seconds = chain(SHAPES[work], folder), options.seconds
                config = chain_config(workload)
            else:
                workload, seconds = resnet(18, folder), 4 * options.seconds
                config = {"model": workload.path, "stages": [{}, {}]}
            for way in WAYS:
                compare(workload, config, way, sources, options.rounds, seconds)


if __name__ == "__main__":
    main()
