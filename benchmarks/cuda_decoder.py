"""One sequence of a Llama on a CUDA stage, against PyTorch under a CUDA graph and the bandwidth.

The weights are random, and the sizes those of Llama 3.2 1B. Both contenders hand each token to the
host before they start the next. The time to the first does not count.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import torch
from rich.console import Console
from rich.table import Table
from torch.nn import functional

from benchmarks.rounds import interleave, ratio
from benchmarks.twins import capture
from examples import smollm
from stageline.pipeline import Pipeline

LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "eos_token_id": 0,
}
# For each kind of weights: the stage's precision, PyTorch's type, and the bytes for each weight.
KINDS = {
    "int4": ("fp32", torch.float16, 0.5 + 4 / smollm.BLOCK),
    "fp16": ("fp16", torch.float16, 2),
    "fp32": ("fp32", torch.float32, 4),
}

_PROMPT, _TOKENS = [*range(1, 33)], 192

Weights = Mapping[str, np.ndarray]
Answer = Callable[[], Iterator[int]]


def random_weights(config: smollm.Config) -> Weights:
    """Layers have the same values, which saves time here. A device has a copy for each."""
    random, hidden = np.random.default_rng(0), config["hidden_size"]
    kv, wide = config["num_key_value_heads"] * smollm.head_size(config), config["intermediate_size"]

    def matrix(rows: int, columns: int) -> np.ndarray:
        return (random.random((rows, columns), np.float32) - 0.5) * np.float32(12 / columns) ** 0.5

    rows = {"q": hidden, "k": kv, "v": kv, "o": hidden}
    layer = {f"self_attn.{name}_proj": matrix(count, hidden) for name, count in rows.items()}
    layer |= {f"mlp.{name}_proj": matrix(wide, hidden) for name in ("gate", "up")}
    layer["mlp.down_proj"] = matrix(hidden, wide)
    for name in "input_layernorm", "post_attention_layernorm":
        layer[name] = np.ones(hidden, np.float32)
    layers = range(config["num_hidden_layers"])
    return {
        "embed_tokens.weight": matrix(config["vocab_size"], hidden),
        "norm.weight": random.choice(np.float32([-1, 1]), hidden),  # or a token predicts itself
        **{f"layers.{i}.{name}.weight": weight for i in layers for name, weight in layer.items()},
    }


def write(folder: Path, weights: Weights, config: smollm.Config, int4: bool) -> Path:
    """Prompts are token ids, so one word is enough for the tokenizer."""
    folder.mkdir()
    words = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words}))
    (folder / "config.json").write_text(json.dumps(config))
    model = smollm.build(weights, config, int4=int4, data=folder / "model.onnx.data")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def in_pytorch(weights: Weights, config: smollm.Config, dtype: torch.dtype) -> Answer:
    """As a careful user would have it: projections joined, fused attention and a static cache.

    The step takes its own token and position on, so nothing is uploaded between two replays.
    """
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, context = smollm.head_size(config), config["max_position_embeddings"]

    def held(*names: str) -> torch.Tensor:
        parts = [torch.from_numpy(weights[f"{name}.weight"]).cuda().to(dtype) for name in names]
        return torch.cat(parts)

    def layer(name: str) -> list[torch.Tensor]:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return [
            held(f"{name}.input_layernorm"),
            held(*(f"{attention}.{part}_proj" for part in "qkv")),
            held(f"{attention}.o_proj"),
            held(f"{name}.post_attention_layernorm"),
            held(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            held(f"{mlp}.down_proj"),
            *torch.zeros(2, 1, kv_heads, context, size, dtype=dtype).cuda(),
        ]

    table, last_norm = held("embed_tokens"), held("norm")
    layers = [layer(f"layers.{i}") for i in range(config["num_hidden_layers"])]
    angles = torch.from_numpy(np.outer(np.arange(context), smollm.frequencies(config)))
    cosines = torch.cat([angles.cos(), angles.cos()], 1).cuda().to(dtype)
    sines = torch.cat([-angles.sin(), angles.sin()], 1).cuda().to(dtype)
    masks = torch.full((context, context), -torch.inf).triu(1).cuda().to(dtype)
    token, position = (torch.zeros(1, dtype=torch.int64).cuda() for _ in range(2))

    def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, weight.shape, weight, config["rms_norm_eps"])

    def step() -> None:
        x, cosine, sine, mask = table[token], cosines[position], sines[position], masks[position]
        for first, qkv, out, second, gate_up, down, keys, values in layers:
            projected = functional.linear(norm(x, first), qkv).view(1, -1, 1, size)
            qk, v = projected.split([heads + kv_heads, kv_heads], 1)
            q, k = torch.addcmul(qk * cosine, qk.roll(size // 2, 3), sine).split(
                [heads, kv_heads], 1
            )
            keys.index_copy_(2, position, k)
            values.index_copy_(2, position, v)
            q = q.view(1, kv_heads, -1, size)  # so that shared keys are read once
            mixed = functional.scaled_dot_product_attention(q, keys, values, mask)
            x = torch.addmm(x, mixed.reshape(1, -1), out.T)
            gate, up = functional.linear(norm(x, second), gate_up).chunk(2, 1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        token.copy_(functional.linear(norm(x, last_norm), table).argmax(1))
        position.add_(1)

    graph, _ = capture(step)

    def answer(step: Callable[[], None] = step) -> Iterator[int]:
        """It keeps `step`, and so the tensors, which a graph does not."""
        position.zero_()
        for each in _PROMPT:
            token.fill_(each)
            graph.replay()
        yield int(token)
        for _ in range(_TOKENS - 1):
            graph.replay()
            yield int(token)

    return answer


def in_stageline(pipeline: Pipeline) -> Iterator[int]:
    return (each.id for each in pipeline.generate(_PROMPT, max_tokens=_TOKENS, ignore_eos=True))


def tokens_a_second(answer: Answer) -> float:
    next(tokens := answer())
    started = time.monotonic()
    return sum(1 for _ in tokens) / (time.monotonic() - started)


def bandwidth(size: int) -> float:
    """The most bytes a second at which the card reads its memory, in a sum over so many."""
    block, seconds = torch.ones(size // 4).cuda(), []
    for _ in range(10):
        torch.cuda.synchronize()
        started = time.monotonic()
        for _ in range(10):
            block.sum()
        torch.cuda.synchronize()
        seconds.append((time.monotonic() - started) / 10)
    return size / min(seconds)


def compare(config: smollm.Config, kinds: Sequence[str], rounds: int = 5) -> None:
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    weights = random_weights(config)
    count = sum(each.size for each in weights.values())
    limit = bandwidth(2 * count)
    table = Table(
        *("Weights", "Same tokens", "Tokens a second", "PyTorch in", "Of it", "Of the bandwidth"),
        title=f"{count / 1e9:.2f} billion weights on {torch.cuda.get_device_name()}",
        caption=f"It reads {limit / 1e9:,.0f} GB/s. Target: 1.0x of PyTorch at equal precision.",
    )
    with tempfile.TemporaryDirectory() as folder:
        written = cache(lambda int4: write(Path(folder, str(int4)), weights, config, int4))
        try:
            for kind in kinds:
                precision, dtype, size = KINDS[kind]
                stage = {"device": "cuda", "precision": precision, "strict": True}
                settings = {"generate": {"max_sequences": 1}, "stages": [stage]}
                with Pipeline.from_config(
                    {"model": written(kind == "int4"), **settings}
                ) as started:
                    answers = partial(in_stageline, started), in_pytorch(weights, config, dtype)
                    same = np.equal(*([*each()] for each in answers)).cumprod().sum()
                    timed = (partial(tokens_a_second, each) for each in answers)
                    rates = interleave(dict(zip(["ours", "graph"], timed, strict=True)), rounds)
                ours = statistics.median(rates["ours"])
                table.add_row(
                    *(kind, "" if kind == "int4" else f"The first {same} of {_TOKENS}"),
                    *(f"{ours:,.0f}", str(dtype).removeprefix("torch."), ratio(*rates.values())),
                    f"{ours * count * size / limit:.0%}",
                )
        finally:
            Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=KINDS, nargs="+", default=[*KINDS])
    compare(LLAMA, parser.parse_args().weights)


if __name__ == "__main__":
    main()
