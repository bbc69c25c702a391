"""Requests of unequal lengths with and without `pad`, and batches in a stage or before them all."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import checker
from benchmarks.workloads import Request, minilm, mlp
from stageline.pipeline import Pipeline
from stageline.pipeline.core.ort import open_session

BATCH = {"max_size": 8}
PADDED = BATCH | {"pad": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), 0)}


def runs(pipeline: Pipeline) -> float:
    families = text_string_to_metric_families(pipeline.metrics())
    return sum(s.value for f in families if f.name == "stageline_stage_runs" for s in f.samples)


def compare(
    path: Path, requests: Sequence[Request], layouts: Mapping[str, dict], rounds: int
) -> None:
    """Each result is checked against that of its request alone. The first layout is the base."""
    session = open_session(str(path))
    checks = [checker(session.run(None, each)[0]) for each in requests]

    def measure(pipeline: Pipeline) -> tuple[float, float]:
        before, started = runs(pipeline), time.monotonic()
        results = list(pipeline.stream(requests))
        rate = len(requests) / (time.monotonic() - started)
        for check, result in zip(checks, results, strict=True):
            check(result[0])
        return rate, runs(pipeline) - before

    with ExitStack() as stack:
        pipelines = (Pipeline.from_config({"model": path} | keys) for keys in layouts.values())
        measures = [partial(measure, stack.enter_context(each)) for each in pipelines]
        contenders = dict(zip(layouts, measures, strict=True))
        figures = {name: np.transpose(own) for name, own in interleave(contenders, rounds).items()}
    baseline, _ = next(iter(figures.values()))
    for name, (rates, counts) in figures.items():
        speed = f"{statistics.median(rates):7.0f} requests/s, {ratio(rates, baseline)}"
        print(f"  {name:30}{speed}, in {min(counts):.0f} to {max(counts):.0f} runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    rounds = parser.parse_args().rounds
    use_two_cores()

    print("MiniLM, 96 requests of 4 to 40 tokens, in batches of 8")
    requests = [minilm(n).request for n in np.random.default_rng(0).integers(4, 41, 96)]
    layouts = {
        "the pipeline's, unpadded": {"batching": BATCH},
        "the pipeline's, with pad": {"batching": PADDED},
        "the stage's, with pad": {"stages": [{"batching": PADDED}]},
    }
    compare(minilm(4).path, requests, layouts, rounds)

    print("A small MLP in four stages, 4,000 requests in batches of 8")
    with tempfile.TemporaryDirectory() as folder:
        _, path, request = mlp(4, 64, Path(folder))
        stages = [{"until": f"x{i}"} for i in range(1, 5)]
        layouts = {
            "each stage's": {"stages": [each | {"batching": BATCH} for each in stages]},
            "the pipeline's": {"stages": stages, "batching": BATCH},
        }
        compare(path, [request] * 4000, layouts, rounds)


if __name__ == "__main__":
    main()
