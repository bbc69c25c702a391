"""A small language model, and questions to it whose answers are known."""

import json
import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from examples import smollm
from stageline.client import Client
from stageline.pipeline.core.ort import open_session

_LAYERS, _WIDTH, _VOCABULARY = 4, 64, 256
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
STAGES = [{"until": "layers.0"}, {"until": "layers.2", "replicas": 2}, {}]
_TIE = 1e-3  # between two logits that are closer, rounding may decide
_PATIENCE = 120  # seconds


class Question(NamedTuple):
    prompt: list[int]
    right: list[int]


def ask(client: Client, question: Question) -> list[int]:
    options = {"max_tokens": len(question.right), "ignore_eos": True, "timeout": _PATIENCE}
    ids = [token.id for token in client.generate(question.prompt, **options)]
    assert ids == question.right, f"{question} got {ids}"
    return ids


def write_model(folder: Path) -> Path:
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


def questions(model: Path) -> Iterator[Question]:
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
