"""SmolLM2-135M on OpenCL: in 4 bits against a CPU stage on the same two cores, and split in fp32.

Prompts are random tokens, new ones in each round, and their time counts. So do all captures.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

import examples.smollm
from benchmarks.answers import draw, from_stageline
from benchmarks.direct import Direct
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.workloads import Request, smollm
from stageline.pipeline import Pipeline
from stageline.pipeline.core.ort import open_session

CPU, OPENCL = {"device": "cpu"}, {"device": "opencl", "strict": True}

_PROMPT, _LAYERS, _KV_HEADS, _HEAD_SIZE = 32, 30, 3, 64
_PASTS = [f"past_key_values.{i}.{part}" for i in range(_LAYERS) for part in ("key", "value")]


def speed(model: Path, count: int, rounds: int) -> Table:
    columns = "Sequences", "OpenCL", "CPU", "Ratio (target: 0.5x)", "Replayed (target: 95%)"
    table = Table(*columns, caption=f"Tokens a second, for {_PROMPT} + {count} tokens")
    with ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(_pipeline(model, stages=[stage])) for stage in (OPENCL, CPU)
        )
        table.title = ours.describe()["stages"][0]["device_name"]
        for sequences in 1, 16:
            seeds, before = {each: iter(range(rounds)) for each in (ours, theirs)}, _runs(ours)

            def rate(pipeline: Pipeline, rows: int = sequences, seeds: dict = seeds) -> float:
                answers = from_stageline(
                    pipeline, draw(rows, _PROMPT, next(seeds[pipeline])), count
                )
                return rows * count / (answers.ended - answers.began)

            rates = interleave({"ours": partial(rate, ours), "cpu": partial(rate, theirs)}, rounds)
            medians = (f"{statistics.median(each):.0f}" for each in rates.values())
            runs = _runs(ours) - before
            replayed = f"{runs['replay'] / runs.total():.1%} of {runs.total():.0f} steps"
            table.add_row(str(sequences), *medians, ratio(*rates.values()), replayed)
    return table


def weights(model: Path) -> Table:
    """After a prompt, a token and a batch, whose programs might each want a layout of their own."""
    with closing(Direct(model, "opencl", strict=True)) as stage:
        for shape in (1, _PROMPT), (1, 1), (16, 1):
            stage(_first_step(np.ones(shape, np.int64)))
        held = sum(buffer.size for buffer in stage.stage.gpu._memories)
    size = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*"))
    table = Table("The file", "Weights on the device", "Ratio (target: 1.3x or less)")
    table.add_row(f"{size / 1e6:.1f} MB", f"{held / 1e6:.1f} MB", f"{held / size:.2f}x")
    return table


def splits(models: list[Path], count: int) -> Table:
    """Three prompts of unequal lengths at once, with the cut where the start measures it."""
    table = Table("Export", "Stages", "Nodes", "Greedy tokens that are the unsplit model's")
    for model in models:
        prompts = [draw(1, length, length)[0] for length in (3, 37, 70)]
        session = open_session(str(model), threads=2)
        right = [_plain_loop(session, prompt, count) for prompt in prompts]
        for stages in [CPU, OPENCL], [OPENCL, CPU]:
            with _pipeline(model, stages=stages) as pipeline:
                same = np.equal(from_stageline(pipeline, prompts, count).tokens, right)
                described = pipeline.describe()["stages"]
            layout = (
                ", ".join(str(each[key]) for each in described) for key in ("device", "nodes")
            )
            table.add_row(model.parent.name, *layout, f"{same.sum()} of {same.size}")
    return table


def _pipeline(model: Path, stages: list[dict]) -> Pipeline:
    return Pipeline.from_config({"model": model, "generate": {}, "stages": stages})


def _runs(pipeline: Pipeline) -> Counter:
    families = text_string_to_metric_families(pipeline.metrics())
    samples = (sample for family in families for sample in family.samples)
    runs = (each for each in samples if each.name == "stageline_stage_runs_total")
    return Counter({each.labels["mode"]: each.value for each in runs})


def _first_step(ids: np.ndarray) -> Request:
    empty = np.zeros((len(ids), _KV_HEADS, 0, _HEAD_SIZE), np.float32)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **dict.fromkeys(_PASTS, empty)}


def _plain_loop(session, prompt: list[int], count: int) -> list[int]:
    feeds, tokens = _first_step(np.array([prompt])), [*prompt]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in _PASTS)]
    for _ in range(count):
        feeds["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        feeds["position_ids"] = np.arange(len(tokens))[None, -feeds["input_ids"].size :]
        logits, *pasts = session.run(outputs, {x.name: feeds[x.name] for x in session.get_inputs()})
        tokens.append(int(logits[0, -1].argmax()))
        feeds |= {"input_ids": np.array([tokens[-1:]]), **dict(zip(_PASTS, pasts, strict=True))}
    return tokens[len(prompt) :]


def main() -> None:
    parts = "speed", "weights", "splits"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--tokens", type=int, default=128, help="in an answer")
    parser.add_argument("--model", type=Path, help="a folder with another export in 4 bits")
    parser.add_argument("--fp32", type=Path, nargs="+", help="folders with other exports to split")
    options = parser.parse_args()
    use_two_cores()
    console = Console(width=120)
    model = options.model / "model.onnx" if options.model else smollm()
    if "speed" in options.only:
        console.print(speed(model, options.tokens, options.rounds))
    if "weights" in options.only:
        console.print(weights(model))
    if "splits" in options.only:
        with tempfile.TemporaryDirectory() as folder:
            models = [each / "model.onnx" for each in options.fp32 or ()]
            models = models or [examples.smollm.write(Path(folder, "built"), int4=False)]
            console.print(splits(models, options.tokens))


if __name__ == "__main__":
    main()
