"""A language model whose attention and cache are on a GPU stage."""

from contextlib import closing

import numpy as np
import onnx
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.generation.scheduler import Shaping
from stageline.pipeline.stages.step import Row
from tests.support import decoders
from tests.support.backends import GPU_KINDS, STANDIN
from tests.support.models import assert_same
from tests.support.observe import metric

# A row's place, and its prompt. They are not in the order of their places, and cross 64 tokens.
PROMPTS = {4: b"a" * 32 + b"quite a long one, 32 letters now", 0: b"b", 2: b"cd", 5: b"e", 1: b"fg"}


def answer(stage, steps):
    """The logits of each step: first each prompt alone, then all together."""
    shaping, lengths = Shaping(128, bucket=64), {place: len(PROMPTS[place]) for place in PROMPTS}
    logits = []
    for place, prompt in PROMPTS.items():
        for past in range(0, len(prompt), count := 32 if len(prompt) > 2 else 1):
            step = shaping.step([Row(place, past, past + count, past)], [[*prompt[past:][:count]]])
            logits.append(stage.step(step.rows, step.tokens, step.width))
    for done in range(steps):
        rows = [Row(place, n + done, n + done + 1, n + done) for place, n in lengths.items()]
        step = shaping.step(rows, [[65 + place + done] for place in lengths])
        logits.append(stage.step(rows, step.tokens, step.width))
    return logits


@pytest.mark.parametrize(
    ("family", "weights", "precision"),
    [("fused", "fp32", "fp32"), ("fused", "fp16", "fp16"), ("standard", "int4", "fp32")],
)
@pytest.mark.parametrize("kind", GPU_KINDS)
def test_the_cache_stays_on_the_device_and_steps_replay(
    kind, family, weights, precision, tmp_path, unoptimized
):
    model = decoders.write_decoder(tmp_path, family, precision=weights, layers=2)
    with (
        closing(decoders.OneStage("cpu", model, rows=6, context=128)) as cpu,
        closing(decoders.OneStage(kind, model, 6, 128, precision=precision, strict=True)) as gpu,
    ):
        assert_same(answer(gpu, 4), answer(cpu, 4), 1e-4 if precision == "fp32" else 1e-2)
        assert gpu.ran[-1].held == cpu.ran[-1].held // (2 if precision == "fp16" else 1)
        for each in gpu, cpu:  # a sixth takes the place of the idle row
            rows = [Row(place, 0, 1) for place in range(6)]
            each.logits = each.step(rows, [[70 + place] for place in range(6)], 128)
        assert_same([gpu.logits], [cpu.logits], 1e-4 if precision == "fp32" else 1e-2)
    assert [ran.mode for ran in gpu.ran].count("capture") == 3  # a chunk, a token, and the batch


@pytest.mark.parametrize("kind", ["cpu", *GPU_KINDS[1:]])
def test_a_step_past_the_cache_fails_and_leaves_the_others_as_they_were(kind, tmp_path):
    model = decoders.write_decoder(tmp_path, layers=1)
    with closing(decoders.OneStage(kind, model, rows=2, context=4)) as stage:
        first = stage.step([Row(1, 0, 1)], [[1, 2, 3, 4]], 4)
        stage.step([Row(1, 0, 1)], [[1, 2, 3]], 4)
        stage.step([Row(0, 0, 2)], [[5, 6, 7, 8]], 4)
        for width in 4, 5:
            with pytest.raises(IndexError, match=r"5 tokens.* does not fit the cache of 4"):
                stage.step([Row(0, 2, 3, 4)], [[9]], width)
        assert_same([stage.step([Row(1, 1, 4, 3)], [[4]], 4)], [first])


@pytest.mark.standin
def test_a_cache_that_does_not_fit_the_device_is_refused_at_the_start(tmp_path):
    model = decoders.write_decoder(tmp_path, layers=1)
    for context, cause in (2**20, "cannot allocate"), (2**23, "over .* elements"):
        with pytest.raises(ConfigError, match=f"{cause}.*lower `max_context`"):
            decoders.OneStage("cuda-standin", model, rows=16, context=context)


@pytest.mark.standin
def test_the_cache_stays_on_the_host_if_the_cpu_has_to_use_it(tmp_path):
    proto = onnx.load(model := decoders.write_decoder(tmp_path, layers=1))
    (node,) = (each for each in proto.graph.node if each.op_type == "GroupQueryAttention")
    node.attribute.append(onnx.helper.make_attribute("q_norm_epsilon", 0.1))
    onnx.save(proto, model)
    with (
        closing(decoders.OneStage("cpu", model, rows=6, context=128)) as cpu,
        closing(decoders.OneStage("cuda-standin", model, rows=6, context=128)) as gpu,
    ):
        assert len(gpu.stage.on_cpu) == 1
        assert_same(answer(gpu, 2), answer(cpu, 2), 1e-4)


@pytest.mark.parametrize(("family", "first"), [("fused", "gpu"), ("plain", "cpu")])
@pytest.mark.parametrize("kind", GPU_KINDS)
def test_a_split_gives_the_plain_loops_tokens(
    kind, family, first, start, tmp_path, monkeypatch, caplog, unoptimized
):
    if kind == "cuda-standin":
        monkeypatch.syspath_prepend(STANDIN)  # workers inherit it
    model = decoders.write_decoder(tmp_path, family, layers=2, context=32)
    on_gpu = {"name": "gpu", "device": kind.removesuffix("-standin"), "strict": True}
    stages = [on_gpu, {}] if first == "gpu" else [{}, on_gpu]
    stages[0] |= {"until": decoders.cut(0)}
    pipeline = start({"model": model, "generate": {"max_sequences": 4}, "stages": stages})

    prompts = "a", "Eighteen letters. ", "abc"
    answers = [pipeline.generate(prompt, max_tokens=12) for prompt in prompts]
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert [token.id for token in tokens] == decoders.plain_loop(model, prompt, 12)
    captures = metric(pipeline.metrics(), "stage_runs_total", stage="gpu", mode="capture")
    assert captures == 2  # for chunks of 16 and 2; the start has run all other shapes
    assert "each sequence runs alone" not in caplog.text


def test_prompts_and_widths_come_in_few_sizes_only_for_a_gpu():
    exact, few = Shaping(1000), Shaping(1000, bucket=64)
    assert {few.count(left) for left in range(1, 999)} == {1, 2, 4, 8, 16, 32, 64}
    assert [exact.count(left) for left in (37, 100)] == [37, 64]
    steps = [[each.step([Row(0, past=n)], [[0]]) for n in range(1000)] for each in (exact, few)]
    needed, widths = np.array([[step.width for step in own] for own in steps])
    assert needed.tolist() == [*range(1, 1001)] and (widths >= needed).all()
    assert {*widths} == {64, 128, 256, 512, 1000}
