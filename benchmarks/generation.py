"""SmolLM2-135M in 4 bits on two cores, against bare loops, onnxruntime-genai and llama.cpp.

A copy is the whole model in a bare loop, with one thread on a core of its own. Stageline has its
default settings. Prompts are random tokens, new ones in each round, and their time counts.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.answers import (
    Answers,
    Contender,
    draw,
    from_llama,
    from_programs,
    from_stageline,
)
from benchmarks.isolation import isolate
from benchmarks.peers import llama, venvs
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import smollm
from stageline.pipeline import Pipeline
from stageline.pipeline.tools.trial import resident_bytes

STAGES, THREADS, THREAD = "Two stages", "One stage, two threads", "One stage, one thread"
REPLICAS, COPY, COPIES = "Two replicas", "One copy", "Two copies"
GENAI, LLAMA = "onnxruntime-genai", "llama.cpp"
LAYOUTS = {STAGES: [{}, {}], THREADS: [{}], THREAD: [{"threads": 1}], REPLICAS: [{"replicas": 2}]}

# Each takes the answers, their number, and their length.
FIGURES: dict[str, Callable[[Answers, int, int], float]] = {
    "tokens a second": lambda a, rows, count: rows * count / (a.ended - a.began),
    "tokens a second after the first": lambda a, rows, count: (
        rows * (count - 1) / (a.ended - a.first)
    ),
    "seconds to the first token": lambda a, rows, count: a.first - a.began,
}
RATE, DECODING, FIRST = FIGURES


class Comparison(NamedTuple):
    figure: str
    ours: str
    theirs: str
    target: str = ""


class Case(NamedTuple):
    sequences: int
    prompt: int  # tokens
    comparisons: list[Comparison]


_ON_THREADS = [Comparison(RATE, THREADS, GENAI, "0.85x or more"), Comparison(RATE, THREADS, LLAMA)]
CASES = {
    "one": Case(1, 32, [Comparison(RATE, STAGES, COPY, "0.8x or more"), *_ON_THREADS]),
    "many": Case(16, 32, [Comparison(RATE, STAGES, COPIES, "0.8x or more"), *_ON_THREADS]),
    "long": Case(
        1,
        1024,
        [
            Comparison(DECODING, STAGES, COPY, "0.7x or more"),
            Comparison(FIRST, STAGES, THREAD, "0.8x or less"),
        ],
    ),
}


def pipeline(model: Path, layout: str) -> Pipeline:
    config = {"model": model / "model.onnx", "generate": {}, "stages": LAYOUTS[layout]}
    return Pipeline.from_config(config)


@contextmanager
def _stageline(model: Path, layout: str) -> Iterator[Contender]:
    with pipeline(model, layout) as started:
        yield partial(from_stageline, started)


def contender(model: Path, name: str) -> AbstractContextManager[Contender]:
    print(f"Starting: {name}", file=sys.stderr)
    if name in LAYOUTS:
        return _stageline(model, name)
    if name == LLAMA:
        return nullcontext(partial(from_llama, [llama.BENCH, "--threads", 2]))
    if name == GENAI:
        return from_programs([venvs.python("genai"), venvs.PROGRAMS / "on_genai.py", model])
    cores = sorted(os.sched_getaffinity(0))[: 2 if name == COPIES else 1]
    loop = [sys.executable, venvs.PROGRAMS / "bare_loop.py", model]
    return from_programs(*([*loop, str(core)] for core in cores))


def compare(case: Case, started: Callable[[str], Contender], count: int, rounds: int) -> Table:
    names = dict.fromkeys(name for each in case.comparisons for name in (each.ours, each.theirs))
    seeds = {name: iter(range(1, rounds + 1)) for name in names}

    def run(name: str) -> Answers:
        length = 1 if name == THREAD else count  # only its first token is compared
        answers = started(name)(draw(case.sequences, case.prompt, next(seeds[name])), length)
        if name != LLAMA and np.shape(answers.tokens) != (case.sequences, length):
            raise SystemExit(f"{name} gave too few tokens")
        return answers

    for name in names:
        started(name)(draw(case.sequences, 4, 0), 3)
    answers = interleave({name: partial(run, name) for name in names}, rounds)

    title = f"{case.sequences} x ({case.prompt:,} + {count}) tokens"
    table = Table("Figure", "Ours", "Against", "Ratio", "Target", "Begin alike", title=title)
    for figure, *pair, target in case.comparisons:
        figures = [[FIGURES[figure](a, case.sequences, count) for a in answers[n]] for n in pair]
        medians = (f"{n}: {statistics.median(f):.4g}" for n, f in zip(pair, figures, strict=True))
        table.add_row(figure, *medians, ratio(*figures), target, _alike(*map(answers.get, pair)))
    return table


def _alike(*both: list[Answers]) -> str:
    """In 4 bits, rounding soon parts two right answers to a random prompt, but seldom at once."""
    ours, theirs = ([each[0] for answers in own for each in answers.tokens] for own in both)
    return f"{np.equal(ours, theirs).sum()} of {len(ours)}" if theirs else ""


def weights(model: Path) -> Table:
    """Each layout runs alone, since a page that processes share counts in part for each."""
    table, sizes = Table("Layout", "Stage files that workers load", "Workers' resident memory"), []
    for layout in STAGES, REPLICAS:
        with pipeline(model, layout) as started:
            from_stageline(started, draw(2, 32, 0), 3)
            stages = started._engine.plan.stages
            files = [path for stage in stages for path in stage.part.files * len(stage.replicas)]
            pids = [pid for stage in started.describe()["stages"] for pid in stage["pids"]]
            sizes.append([sum(path.stat().st_size for path in files), resident_bytes(pids)])
        table.add_row(layout, *(f"{size / 2**20:,.0f} MiB" for size in sizes[-1]))
    files, resident = np.divide(*sizes)
    table.add_row("Ratio", f"{files:.2f}x (target: 0.7x or less)", f"{resident:.2f}x")
    return table


def main() -> None:
    parts = [*CASES, "weights"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--tokens", type=int, default=128, help="in an answer; 2 or more")
    parser.add_argument("--model", type=Path, help="a folder with another export")
    options = parser.parse_args()
    use_two_cores()
    model = options.model or smollm().parent
    isolate(lambda: (venvs.install("genai"), llama.install()))
    console = Console(width=160)
    with ExitStack() as stack:
        started = cache(lambda name: stack.enter_context(contender(model, name)))
        for case in (case for name, case in CASES.items() if name in options.only):
            console.print(compare(case, started, options.tokens, options.rounds))
    if "weights" in options.only:
        console.print(weights(model))


if __name__ == "__main__":
    main()
