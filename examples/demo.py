"""Serves MiniLM in stages, streams sentences to it over gRPC, and shows which ones match."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import steps
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.progress import track
from rich.table import Table
from vocabulary import REPOSITORY

from stageline.client import Client

CONFIG = Path(__file__).with_name("minilm.yaml")
BATCH = 4
PASSES = 5  # the first meets each shape, and the others replay what it captured

QUESTIONS = [
    "How do I reset my password?",
    "Will it rain this weekend?",
    "My laptop will not turn on.",
    "What should I cook tonight?",
    "When is the next train to Lyon?",
    "The puppy keeps chewing my shoes.",
]
ANSWERS = [
    "Young dogs bite things while they are teething.",
    "Try a mushroom risotto for dinner.",
    "Follow the link on the login page to recover your account.",
    "It departs from platform four at noon.",
    "Showers are forecast for Saturday and Sunday.",
    "Check that the computer's battery is charged.",
]

console = Console()


@contextmanager
def serving() -> Iterator[Client]:
    ports = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    command = [sys.executable, "-m", "stageline.cli", "serve", str(CONFIG), *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = server.stdout.readline()  # ready grpc=HOST:PORT metrics=URL
            if not ready:
                sys.exit("The server did not start.")
            console.print(ready, markup=False, highlight=False)
            with Client(ready.split()[1].removeprefix("grpc=")) as client:
                yield client
                client.stop()
            console.print(f"The server stopped with status {server.wait()}.")
        finally:
            server.terminate()


def show_matches(vectors: np.ndarray) -> None:
    similarity = vectors[: len(QUESTIONS)] @ vectors[len(QUESTIONS) :].T
    table = Table("Sentence", "Best match", "Cosine")
    for question, scores in zip(QUESTIONS, similarity, strict=True):
        table.add_row(question, ANSWERS[scores.argmax()], f"{scores.max():.2f}")
    console.print(table)


def show_agreement(batches: list[dict[str, list[str]]], outputs: list[np.ndarray]) -> None:
    whole = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    def embed(batch: dict[str, list[str]]) -> np.ndarray:
        tokens = steps.tokenize(np.array(batch["text"], object))
        return steps.pool(whole.run(None, tokens)[0], tokens["attention_mask"])["embedding"]

    expected = list(map(embed, batches)) * PASSES
    pairs = zip(outputs, expected, strict=True)
    error = max(np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs)
    console.print(f"Against the unsplit model, the largest difference is {error:.1e}", end=" ")
    console.print("of the largest output.\n")
    if not error <= 1e-4:
        sys.exit("That is more than the 1e-4 allowed.")


def read_metrics(client: Client) -> dict[tuple[str, str], float]:
    """Seconds by stage and phase, and runs by stage and mode."""
    values = defaultdict(float)
    for family in text_string_to_metric_families(client.metrics()):
        for name, labels, value, *_ in family.samples:
            if name in ("stageline_stage_seconds_sum", "stageline_stage_runs_total"):
                values[labels["stage"], labels.get("phase") or labels["mode"]] = value
    return values


def show_stages(client: Client, before: dict[tuple[str, str], float], requests: int) -> None:
    after = read_metrics(client)
    table = Table("Stage", "Device", "Nodes", "Replays", "Wait", "Compute", "Copy")
    table.title = "Mean latency of each stage, after the first pass"
    for stage in client.describe()["stages"]:
        grown = {
            what: after[name, what] - before[name, what]
            for name, what in after
            if name == stage["name"]
        }
        times = (f"{1e3 * grown[phase] / requests:.1f} ms" for phase in ("wait", "compute", "copy"))
        replayed = f"{grown['replay']:.0f} of {requests}"
        table.add_row(stage["name"], stage["device"], str(stage["nodes"]), replayed, *times)
    console.print(table)


def main() -> None:
    sentences = QUESTIONS + ANSWERS
    batches = [{"text": sentences[at : at + BATCH]} for at in range(0, len(sentences), BATCH)]
    with serving() as client:
        outputs = [result["embedding"] for result in client.stream(batches)]
        before = read_metrics(client)
        again = batches * (PASSES - 1)
        results = track(client.stream(again), "Streaming", total=len(again), transient=True)
        outputs += [result["embedding"] for result in results]

        show_matches(np.concatenate(outputs[-len(batches) :]))
        show_agreement(batches, outputs)
        show_stages(client, before, len(again))


if __name__ == "__main__":
    main()
