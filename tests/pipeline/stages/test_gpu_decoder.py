"""A language model whose attention and cache are on a GPU stage."""

import pytest

from tests.support import decoders
from tests.support.backends import GPU_KINDS, STANDIN
from tests.support.observe import metric


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_a_gpu_stage_gives_the_plain_loops_tokens(kind, start, tmp_path, monkeypatch, caplog):
    if kind == "cuda-standin":
        monkeypatch.syspath_prepend(STANDIN)  # workers inherit it
    model = decoders.write_decoder(tmp_path, "plain", layers=1, context=32)
    # Each kernel takes long to compile, so the GPU gets only what the cache and its padding reach.
    attention = "layers.0.self_attn"
    before = {"until": [f"{attention}.{end}" for end in ("q", "k", "v_proj.heads")]}
    on_gpu = {"until": f"{attention}.mixed", "device": kind.removesuffix("-standin")}
    stages = [before, on_gpu | {"name": "gpu"}, {}]
    pipeline = start({"model": model, "generate": {"max_sequences": 2}, "stages": stages})

    prompts = "a", "Eighteen letters. "  # of the lengths that the start has compiled for
    answers = [pipeline.generate(prompt, max_tokens=12) for prompt in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert [token.id for token in answer] == decoders.plain_loop(model, prompt, 12)

    stage = pipeline.describe()["stages"][1]
    assert stage["cpu_nodes"] < stage["nodes"] / 2
    assert metric(pipeline.metrics(), "stage_runs_total", stage="gpu", mode="replay") > 0
    assert "each sequence runs alone" not in caplog.text
