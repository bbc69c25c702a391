"""The commands, for pipelines with `generate` or `state`."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
import yaml

from stageline.cli.load import LoadFlags
from stageline.pipeline import ConfigError
from stageline.pipeline.config.configure import configure
from stageline.pipeline.generation.scheduler import StepScheduler
from stageline.pipeline.runtime.generation import GenerationLoop
from stageline.pipeline.runtime.state import StateKeeper
from stageline.pipeline.tools import trial
from stageline.pipeline.tools.verify import verify
from tests.support import decoders
from tests.support.decoders import STATE, cut, write_decoder, write_recurrent
from tests.support.models import floats
from tests.support.serving import write_config

STAGES = [{"until": cut(0)}, {}]
LOGITS = {"a prompt", "a prompt in chunks", "a step alone", "a step in a batch"}


def generating(folder, *family, **options):
    model = write_decoder(folder / "decoder", *family, layers=2, **options)
    return {"model": str(model), "generate": {"max_sequences": 6}, "stages": STAGES}


def stateful(folder):
    return {"model": str(write_recurrent(folder / "rnn.onnx")), "state": STATE, "stages": STAGES}


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [("fused", {"precision": "int4"}, 0.05), ("plain", {"merged": True}, 0.001)],
)
def test_verify_compares_each_kind_of_step(stageline, tmp_path, family, options, tolerance):
    config = write_config(tmp_path, generating(tmp_path, family, **options))
    report = json.loads(stageline("verify", config, "--json").stdout)
    *logits, tokens = report["tensors"]
    assert report["passed"] and tokens["tensor"] == "tokens"
    assert LOGITS - {"a step alone"} <= {each["of"] for each in logits} <= LOGITS
    assert {each["tolerance"] for each in logits} == {tolerance}


@pytest.mark.opencl
@pytest.mark.usefixtures("unoptimized")
def test_verify_does_not_hold_the_cpus_rounding_against_a_gpu(stageline, tmp_path):
    model = write_decoder(tmp_path, precision="int4", layers=1, context=32)
    keys = {"model": str(model), "generate": {"max_sequences": 2}, "devices": "opencl"}
    report = json.loads(stageline("verify", write_config(tmp_path, keys), "--json").stdout)
    assert report["passed"] and max(each["difference"] for each in report["tensors"]) < 1e-4


def test_verify_finds_wrong_chunks_batches_and_tokens(start, tmp_path, monkeypatch):
    keys = generating(tmp_path)
    pipeline, batch, append = start(keys), StepScheduler._step, GenerationLoop._append

    def wrong(owner, name, fault):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            verdict = verify(pipeline, configure(keys), {}, None)
        assert not verdict.passed and not verdict.first_wrong.stage
        return {each.of for each in verdict.comparisons if not each.agrees}

    def forgetful(*arguments):
        made = batch(*arguments)
        rows, tokens = made.step.rows, made.step.tokens
        if len(tokens[0]) > 1 and rows[0].past:
            tokens[0][:-1] = tokens[0][-2::-1]
        tokens.reverse()
        return made

    def off_by_one(loop, step, generation, token, now):
        append(loop, step, generation, (token + 1) % decoders.VOCABULARY, now)

    found = wrong(StepScheduler, "_step", forgetful)
    assert found >= {"a prompt in chunks", "a step in a batch"} and "a prompt" not in found
    assert wrong(GenerationLoop, "_append", off_by_one) == {"5 answers"}


@pytest.mark.opencl
def test_verify_blames_the_stage_of_a_decoder_that_differs(stageline, tmp_path):
    (tmp_path / "ops.py").write_text(
        "from stageline.pipeline import elementwise\n"
        "twice = elementwise('com.example.Twice', 'x * 3.0f')(lambda x: x * 2)"
    )
    keys = generating(tmp_path)
    model = onnx.load(keys["model"])
    model.graph.node[-1].output[0] = "half"
    model.graph.node.append(
        onnx.helper.make_node("Twice", ["half"], ["logits"], domain="com.example")
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    onnx.save(model, keys["model"])
    keys |= {"ops": ["ops.py"], "stages": [{"until": "half"}, {"name": "odd", "device": "opencl"}]}
    done = stageline("verify", write_config(tmp_path, keys))
    assert done.returncode == 1 and "is 'logits', in stage 'odd' (opencl:0)" in done.stdout


def test_verify_needs_a_state_that_is_fed_back_and_that_shows(start, tmp_path, monkeypatch):
    keys = stateful(tmp_path)
    pipeline, config, begin = start(keys), configure(keys), StateKeeper._start
    assert verify(pipeline, config, {"x": floats(2, 8)}, None).passed

    idle = verify(pipeline, config, {"x": np.zeros((2, 8), np.float32)}, None)
    assert not idle.passed and idle.comparisons[-1].difference == "constant"

    def afresh(keeper, sequence, request):
        sequence.history, request.follows = type(sequence.history)(), None
        return begin(keeper, sequence, request)

    monkeypatch.setattr(StateKeeper, "_start", afresh)
    wrong = verify(pipeline, config, {"x": floats(2, 8)}, None).first_wrong
    assert (wrong.stage, wrong.tensor, wrong.of) == (None, "y", "request 2")


def test_bench_times_whole_answers_of_a_server(stageline, serve, tmp_path):
    server = serve(generating(tmp_path, context=40))
    target = f"grpc://{server.address}"
    report = json.loads(stageline("bench", target, "--seconds", 0.01, "--json").stdout)
    assert [report[key] for key in ("sequences", "prompt_tokens", "answer_tokens")] == [6, 20, 20]
    assert report["throughput"] > 0 and len(report["stages"]) == 2
    assert all(0 < report[k]["p50"] <= report[k]["p99"] for k in ("first_token", "between_tokens"))
    shown = stageline("bench", target, "--seconds", 0.01, "--sequences", 1, "--answer-tokens", 1)
    assert "tokens/s, with one sequence" in shown.stdout and "Between" not in shown.stdout
    refused = stageline("bench", target, "--prompt-tokens", 30, "--answer-tokens", 11)
    assert refused.returncode == 2 and "past the context of 40" in refused.stderr
    refused = stageline("run", target, tmp_path / "decoder/model.onnx", "-o", tmp_path / "out")
    assert refused.returncode == 2 and "use `stageline chat`" in refused.stderr


def test_profile_follows_each_step_through_the_stages(stageline, tmp_path):
    trace, page = tmp_path / "trace.json", tmp_path / "page.html"
    flags = "--seconds", 0.01, "--answer-tokens", 9, "--trace", trace, "--html", page, "--json"
    done = stageline("profile", write_config(tmp_path, generating(tmp_path)), *flags)
    report = json.loads(done.stdout)
    assert report["first_token"]["p50"] > 0
    assert "GroupQueryAttention" in {each["operator"] for each in report["nodes"]}
    phases = Counter(event["ph"] for event in json.loads(trace.read_text())["traceEvents"])
    assert phases["X"] == 2 * phases["s"] == 2 * phases["f"] >= 2 * (6 + 8) and not phases["t"]
    shown = page.read_text()
    assert "tokens/s" in shown and "Between tokens" in shown and cut(0) in shown
    assert "past_key_values" not in shown and "batching" not in shown


def test_run_takes_its_files_as_one_sequence_and_bench_opens_several(stageline, serve, tmp_path):
    keys, xs = stateful(tmp_path), [floats(1, 8, seed=i) for i in range(3)]
    target = f"grpc://{serve(keys).address}"
    for name, x in zip("cab", xs, strict=True):
        np.save(tmp_path / name, x)
    done = stageline("run", target, *(tmp_path / f"{n}.npy" for n in "cab"), "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    ys = [np.load(tmp_path / f"{name}.npz")["y"] for name in "cab"]
    np.testing.assert_allclose(ys, decoders.state_loop(keys["model"], xs), atol=1e-5)
    report = json.loads(stageline("bench", target, "--seconds", 0.05, "--json").stdout)
    assert report["sequences"] == 7 and report["throughput"] > 0 and report["latency"]["p50"] > 0
    assert "give 64 at most" in stageline("bench", target, "--sequences", 65).stderr


def test_profile_shows_no_held_state_on_the_links(stageline, tmp_path):
    config, page = write_config(tmp_path, stateful(tmp_path)), tmp_path / "page.html"
    done = stageline("profile", config, "--seconds", 0.05, "--sequences", 2, "--html", page)
    assert "requests/s, with 2 sequences at once" in done.stdout
    links = page.read_text().partition('id="links"')[2]
    assert cut(0) in links and "h.0" not in links


@pytest.mark.parametrize(
    ("flags", "kind", "flag"),
    [
        (LoadFlags(sample_file="a.npz"), "generate", "--sample"),
        (LoadFlags(sequences=2), None, "--sequences"),
        (LoadFlags(answer_tokens=2), "state", "--answer-tokens"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(flags, kind, flag):
    with pytest.raises(ConfigError, match=flag):
        flags.check(kind)


def test_plan_counts_the_cache_of_a_decoder(stageline, start, tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_MAX_ROUNDS", 1)
    model, file = write_decoder(tmp_path, layers=2), tmp_path / "p.yaml"

    def plan(*flags):
        return stageline("plan", model, "--devices", "cpu,cpu", "-o", file, *flags)

    # The weights take 0.3 MiB, and each layer's cache 1 MiB.
    layouts = json.loads(plan("--memory", "1.6MiB", "--json").stdout)["layouts"]
    assert all(len(each["config"]["stages"]) == 2 and each["measured"] > 0 for each in layouts)
    written = yaml.safe_load(file.read_text())
    assert written["generate"] == {} and list(written) == ["model", "generate", "stages"]
    answer = [token.id for token in start(file).generate("Hello", max_tokens=5)]
    assert answer == decoders.plain_loop(model, "Hello", 5)
    assert "lower --max-context or" in plan("--memory", "1.6MiB", "--max-sequences", 32).stderr
