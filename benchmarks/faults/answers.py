"""Clients check every token of a small language model, while its workers are killed at random."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from rich.console import Console
from rich.progress import track

from benchmarks.memory import status
from benchmarks.served import serving
from examples import smollm
from stageline.client import Client
from stageline.pipeline.core.ort import open_session

_CLIENTS, _LAYERS, _WIDTH, _VOCABULARY = 16, 4, 64, 256
_LONGEST_PROMPT, _LONGEST_ANSWER = 200, 48
_CONFIG = {
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": _LAYERS,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
    "eos_token_id": 0,
}
_STAGES = [{"until": "layers.0"}, {"until": "layers.2", "replicas": 2}, {}]
_WORKERS = 4
_TIE = 1e-3  # between two logits that are closer, rounding may decide
_GROWTH = 1.05  # of a process's resident memory, which an allocator's spare pages explain
_PATIENCE = 120  # seconds


class Question(NamedTuple):
    prompt: list[int]
    right: list[int]


def answers(folder: Path, total: int, kills: int, remote: bool = False) -> dict[str, object]:
    """With `remote`, the last stage runs in a `stageline worker`."""
    model = _write_model(folder)
    questions = [*islice(_questions(model), total)]
    config, chance = {"model": model, "generate": {}, "stages": _STAGES}, random.Random(0)
    # None comes in the last tenth, so that there are no new workers at the end.
    moments = chance.sample(range(total * 9 // 10), kills)

    def ask(question: Question) -> None:
        options = {"max_tokens": len(question.right), "ignore_eos": True, "timeout": _PATIENCE}
        ids = [token.id for token in client.generate(question.prompt, **options)]
        assert ids == question.right, f"{question} got {ids}"

    with ExitStack() as stack:
        if remote:
            config = stack.enter_context(_hosted(folder, config))
        client = stack.enter_context(Client(stack.enter_context(serving(config))))
        threads = ThreadPoolExecutor(_CLIENTS)
        stack.callback(threads.shutdown, cancel_futures=True)
        list(threads.map(ask, questions[: max(total // 10, 2 * _CLIENTS)]))
        killed, calls = set[int](), deque[Future[None]]()
        before, began = _usage(_workers(client, killed)), time.monotonic()
        for turn, question in enumerate(track(questions, "Answers", console=Console(stderr=True))):
            victim = chance.choice(_workers(client, killed)) if turn in moments else None
            calls.append(threads.submit(ask, question))
            if victim:
                time.sleep(chance.uniform(0, 0.02))  # or it would always be just after a step
                os.kill(victim, signal.SIGKILL)
                killed.add(victim)
            if len(calls) > 4 * _CLIENTS:  # so that the answers cannot run ahead of the kills
                calls.popleft().result()
        for call in calls:
            call.result()
        seconds, after = time.monotonic() - began, _usage(_workers(client, killed))

    figures = {
        "Answers, all right": total,
        "Tokens": sum(len(each.right) for each in questions),
        "Seconds": round(seconds),
        "Kills": len(killed),
    }
    grown = []
    for name, (memory, files) in before.items():
        later, open_later = after[name]
        figures[name] = f"{memory >> 20} to {later >> 20} MiB, {files} to {open_later} descriptors"
        grown += [name] * (later > memory * _GROWTH or open_later > files)
    assert not grown, f"{grown} grew: {figures}"
    return figures


def _workers(client: Client, killed: set[int]) -> list[int]:
    """Once all that were killed have been replaced."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        pids = [pid for stage in client.describe()["stages"] for pid in stage["pids"]]
        if len(pids) == _WORKERS and killed.isdisjoint(pids):
            return pids
        time.sleep(0.02)
    raise TimeoutError("a worker was not replaced")


def _usage(workers: list[int]) -> dict[str, tuple[int, int]]:
    """The resident bytes and the descriptors of the workers and of their parents."""
    parents = dict.fromkeys(
        Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1] for pid in workers
    )
    named = dict(zip(["Server", "Remote host"], parents, strict=False))
    named |= {f"Worker {i}": pid for i, pid in enumerate(workers)}
    return {
        name: (status(pid, "VmRSS"), len([*Path(f"/proc/{pid}/fd").iterdir()]))
        for name, pid in named.items()
    }


@contextmanager
def _hosted(folder: Path, config: dict) -> Iterator[dict]:
    (token := folder / "token").write_text(os.urandom(16).hex())
    flags = "--listen", "127.0.0.1:0", "--token-file", token
    command = [sys.executable, "-m", "stageline.cli", "worker", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        try:
            last = {"host": host.stdout.readline().split()[1].removeprefix("grpc=")}
            yield config | {"stages": [*_STAGES[:-1], last], "workers": {"token_file": token}}
        finally:
            host.terminate()


def _write_model(folder: Path) -> Path:
    """Its attention is sharp, so that a fault anywhere in the cache changes the tokens."""
    normal = np.random.default_rng(0).standard_normal
    weights = {"embed_tokens": normal((_VOCABULARY, _WIDTH)), "norm": normal(_WIDTH) / 2}
    attention = [f"self_attn.{part}_proj" for part in "qkvo"]
    for layer in range(_LAYERS):
        for name in *attention, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj":
            weights[f"layers.{layer}.{name}"] = normal((_WIDTH, _WIDTH)) * 1.5 / _WIDTH**0.5
        for name in "input_layernorm", "post_attention_layernorm":
            weights[f"layers.{layer}.{name}"] = np.ones(_WIDTH)
    weights = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    onnx.save(smollm.build(weights, _CONFIG, int4=False), folder / "model.onnx")
    letters = {chr(0x100 + id): id for id in range(_VOCABULARY)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": letters, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder / "model.onnx"


def _questions(model: Path) -> Iterator[Question]:
    """Random prompts, each with a plain loop's answer. That ends early rather than at a tie."""
    session = open_session(str(model))
    names = [each.name for each in session.get_inputs()]
    empty = np.zeros((1, _CONFIG["num_key_value_heads"], 0, smollm.head_size(_CONFIG)), np.float32)
    for chance in map(random.Random, count()):
        new = prompt = chance.choices(range(_VOCABULARY), k=chance.randint(1, _LONGEST_PROMPT))
        pasts, right = [empty] * 2 * _LAYERS, []
        for _ in range(chance.randint(1, _LONGEST_ANSWER)):
            mask = np.ones((1, len(prompt) + len(right)), np.int64)
            feeds = dict(zip(names, [np.array([new]), mask, *pasts], strict=True))
            logits, *pasts = session.run(None, feeds)
            second, first = np.sort(logits[0, -1])[-2:]
            if first - second < _TIE:
                break
            right += (new := [int(logits[0, -1].argmax())])
        if right:
            yield Question(prompt, right)
