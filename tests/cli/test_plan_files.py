"""`plan` on whole configurations."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import yaml

from stageline.cli.planfile import Flags, read_config, render
from stageline.pipeline.config.configure import configure
from stageline.pipeline.config.sources import config_files
from stageline.pipeline.config.yamlfile import Unquoted, YamlFile
from stageline.pipeline.tools import padding, trial
from tests.support.models import assert_same, floats, reference, write

STEPS = """
import itertools, time
import numpy as np

calls = itertools.count()

def slow(x):
    time.sleep(0.01)
    return {"x0": x}

def counting(y):
    time.sleep(0.01)
    return {"n": next(calls)}

def double(y):
    return {"z": 2 * y}

class Decode:
    def __init__(self, width, scale):
        self.width, self.scale = width, scale

    def __call__(self, blob, bias=0):
        row = np.resize(np.frombuffer(blob[0], np.uint8), (1, self.width))
        return {"x": (self.scale * row + bias).astype(np.float32)}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with Python stages, a sample and a model of four layers, from `x0` to `y`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "_MAX_ROUNDS", 1)
    (folder := Path("app")).mkdir()
    (folder / "steps.py").write_text(STEPS)
    np.savez(folder / "sample.npz", x=floats(1, 256))
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(4))
    weights = {f"w{i}": floats(256, 256, seed=i) / 16 for i in range(4)}
    write(folder / "m.onnx", f"g (float[N,256] x0) => (y) {{ {body} y = Neg(x4) }}", **weights)
    return folder


@pytest.fixture
def plan(stageline, project):
    """The report on a file of this text, which has to stay as it is."""

    def run(text, *flags):
        (file := project / "p.yaml").write_text(text)
        done = stageline("plan", file, "--devices", "cpu,cpu", "--json", *flags)
        assert done.returncode == 0 and file.read_text() == text, done.stderr
        return json.loads(done.stdout) | {"warnings": done.stderr}

    return run


def stages_in(report):
    return [layout["config"]["stages"] for layout in report["layouts"]]


def test_it_replicates_a_slow_function_and_cuts_the_model_between_two(
    plan, start, project, monkeypatch
):
    monkeypatch.setattr(trial, "_MAX_ROUNDS", 3)  # so that one stall does not choose the winner
    text = """
        model: m.onnx
        sample: sample.npz
        stages: [{python: steps.py:slow}, {inputs: {x0: stage0.x0}}, {python: steps.py:double}]
        outputs: {z: stage2.z, y: stage1.y}
    """
    Path("out").mkdir()
    plan(text, "--memory", "0.6MiB", "-o", "out/best.yaml")
    slow, first, second, double = yaml.safe_load(Path("out/best.yaml").read_text())["stages"]
    assert slow == {"name": "stage0", "python": "../app/steps.py:slow", "replicas": 2}
    assert (first["name"], first["until"], "inputs" in second) == ("stage1", "x2", False)
    assert double == {"name": "stage2", "python": "../app/steps.py:double"}
    (y,) = reference(project / "m.onnx", {"x0": floats(3, 256)})
    assert_same(start("out/best.yaml").infer({"x": floats(3, 256)}), [2 * y, y])


def test_between_python_stages_only_the_model_is_batched(plan, project, start):
    text = "g (float[N,1024] x) => (y) { y = MatMul(x, w) }"
    write(project / "wide.onnx", text, w=floats(1024, 1024) / 32)
    report = plan(
        """
        sample: {blob: [!!binary /9j/4AA=], bias: 1.5}
        stages:
          - {python: steps.py:Decode, params: {width: 1024, scale: 1e-2}}
          - {model: wide.onnx}
          - {python: steps.py:double}
        """
    )
    batched = [["batching" in stage for stage in stages] for stages in stages_in(report)]
    assert {*map(tuple, batched)} == {(False, True, False), (False, False, False)}
    assert not any(each["failure"] or "batching" in each["config"] for each in report["layouts"])
    request = {"blob": np.array([b"\x00\xff"], object)}
    assert_same(*(start(f"app/{each}.yaml").infer(request) for each in ("p.planned", "p")))


def test_an_input_with_a_default_that_the_sample_names_is_measured_too(plan, project, start):
    write(project / "k.onnx", "g (float[N] x, float k) => (y) { y = Mul(x, k) }", k=np.float32(2))
    plan("{model: k.onnx, sample: {x: [1], k: 3}, batching: {}}")
    assert start("app/p.planned.yaml").infer({"x": [1.0]})[0] == [2]


@pytest.mark.parametrize(
    ("pooling", "worth", "pads"),
    [
        ("ReduceSum(h, a)", 0.01, True),
        ("ReduceSum(h, a)", 99, False),
        ("Softmax<axis=1>(h)", 0.01, False),
    ],
)
def test_pad_is_written_if_it_is_safe_and_measures_faster(
    plan, project, monkeypatch, pooling, worth, pads
):
    ends = "g (int64[N,L] ids, int64[N,L] mask) => (y) <int64[1] a = {1}, int64[1] b = {2}>"
    body = "e = Gather(w, ids) f = Cast<to=1>(mask) m = Unsqueeze(f, b) h = Mul(e, m)"
    write(project / "e.onnx", f"{ends} {{ {body} y = {pooling} }}", w=floats(20, 6))
    lengths, infer = set(), trial.Pipeline.stream

    def noting(pipeline, requests, **options):
        noted = (lengths.add(each["ids"].shape[1]) or each for each in requests)
        return infer(pipeline, noted, **options)

    monkeypatch.setattr(padding, "_WORTH", worth)
    monkeypatch.setattr(trial.Pipeline, "stream", noting)
    stage = "{threads: 1, replicas: 1, batching: {max_size: 8}}"
    report = plan(f"{{model: e.onnx, shapes: {{ids: [1, 8]}}, stages: [{stage}]}}")
    (written,) = configure("app/p.planned.yaml").stages
    assert written.batching.pad == ({"ids": 0, "mask": 0} if pads else {})
    if pooling.startswith("Softmax"):
        assert "padding changes output 'y'" in report["pad"]["failure"]
    else:
        assert report["pad"]["gain"] > 0 and lengths == {*range(2, 9)}


def test_no_layout_changes_a_key_that_is_written(plan):
    written = [
        {"name": "in", "python": "steps.py:slow", "replicas": 1},
        {"name": "a", "until": "x1", "threads": 3},
        {"name": "b", "device": ["adreno", "cpu"], "replicas": 3},
        {"name": "c", "replicas": ["cpu", "cpu"], "timeout": "1m"},
    ]
    keys = {"model": "m.onnx", "sample": "sample.npz", "batching": {"max_size": 3}}
    report = plan(yaml.safe_dump(keys | {"stages": written}))
    for layout in report["layouts"]:
        assert layout["config"]["batching"] == {"max_size": 3}
        for ours, theirs in zip(written[1:], layout["config"]["stages"][1:], strict=True):
            assert ours.items() <= theirs.items() and "batching" not in theirs
    planned = yaml.safe_load(Path("app/p.planned.yaml").read_text())
    assert keys.items() <= planned.items() and planned["stages"][0] == written[0]
    assert planned["stages"][2]["until"] in ("x2", "x3", "x4")
    assert report["warnings"].count("adreno:0 is absent") == 1


def test_nothing_may_overtake_before_a_function_that_remembers(plan):
    stages = "[{python: steps.py:slow}, {model: m.onnx}, {python: steps.py:counting}]"
    report = plan(f"{{sample: sample.npz, stages: {stages}}}")
    assert not any({"replicas", "batching"} & {*own} for each in stages_in(report) for own in each)
    assert "'stage2' answers the same inputs differently" in report["warnings"]


def test_cuts_that_are_to_move_are_not_written(plan):
    report = plan("{model: m.onnx, devices: [cpu, cpu], rebalance: {}}", "--goal", "latency")
    assert not any("until" in stage for stages in stages_in(report) for stage in stages)
    assert configure("app/p.planned.yaml").rebalance


def test_a_pipeline_with_state_is_measured_in_sequences(plan, project, start):
    text = "g (float[1,4] x, float[1,4] h) => (y, next) { next = Add(x, h) y = Neg(next) }"
    write(project / "s.onnx", text)
    plan("{model: s.onnx, state: {tensors: {h: next}}}", "--goal", "latency")
    with start("app/p.planned.yaml").sequence() as sequence:
        assert [sequence.infer({"x": np.ones((1, 4), "f")})[0][0, 0] for _ in "ab"] == [-1, -2]


def test_for_latency_it_tries_a_models_towers_side_by_side(plan, project, start):
    body = "a = MatMul(x, w) b = MatMul(x, v) c = MatMul(a, v) d = MatMul(b, w) y = Add(c, d)"
    weights = {"w": floats(512, 512) / 20, "v": floats(512, 512, seed=1) / 20}
    path = write(project / "t.onnx", f"g (float[64,512] x) => (y) {{ {body} }}", **weights)
    layouts = plan("model: t.onnx", "--goal", "latency")["layouts"]
    towers = next(each for each in layouts if "|" in each["layout"])
    assert [stage.get("until") for stage in towers["config"]["stages"]] == ["c", "d", None]
    assert towers["measured"] > 0
    pipeline, request = start(towers["config"]), {"x": floats(64, 512)}
    assert [stage["inputs"] for stage in pipeline.describe()["stages"][:2]] == [{"x": "x"}] * 2
    assert_same(pipeline.infer(request), reference(path, request))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("model: m.onnx", ["-o", "app/p.yaml", "--force"], "-o would overwrite app/p.yaml"),
        ("model: m.onnx\nstagse: []", [], "p.yaml:2: stagse: unknown key"),
        ("{model: m.onnx, sample: a.npz}", ["--sample", "b.npz"], "has `sample` already"),
        ("{model: m.onnx, cluster: {ray: auto}}", [], "cannot choose devices in a `cluster`"),
        pytest.param(
            f"model: m.onnx\nsample: {{a: &a {'x' * 600_000}, b: *a}}", [], "over 1 MiB", id="large"
        ),
        ("model: old.stageline", [], "a bundle's cuts are settled"),
        ("{model: m.onnx, stages: [{until: x9}, {}]}", [], "`until: x9` names no tensor"),
        ("{model: m.onnx, stages: [{device: cpu, memory: 1MiB}]}", [], "no layout fits"),
    ],
)
def test_what_cannot_be_planned_is_refused(stageline, project, text, flags, message):
    (project / "old.stageline").symlink_to(
        Path(__file__).parents[1] / "pipeline/bundle/format1.stageline"
    )
    (file := project / "p.yaml").write_text(text)
    done = stageline("plan", file, "--devices", "cpu", *flags)
    assert done.returncode == 2 and message in done.stderr
    assert file.read_text() == text and not (project / "p.planned.yaml").exists()


def rewritten(file, output):
    config = read_config(str(file), Flags())
    output.write_text(render(config.given, [""] * len(config.stages), output.parent))
    return output


@pytest.mark.parametrize("folder", ["app", "deep/er", "link", "."])
def test_every_path_means_the_same_file_from_another_folder(project, folder):
    Path("deep/er").mkdir(parents=True)
    Path("link").symlink_to("deep/er")
    (file := project / "p.yaml").write_text(
        f"""
        sample: ./sample.npz
        ops: steps.py
        weights: ../w.safetensors
        crash_dir: ~/crashes
        stages: [{{python: steps.py:slow}}, {{model: m.onnx, host: 'board:1'}}]
        workers: {{token_file: {project.absolute()}/token}}
        server: {{tls: {{cert: tls/cert, key: ../link/key}}, listen: 'unix:socket'}}
        """
    )
    output = rewritten(file, Path(folder, "new.yaml"))
    before, after = ([*config_files(configure(each))][1:] for each in (file, output))
    assert len(before) > 8 and [*map(os.path.realpath, before)] == [*map(os.path.realpath, after)]
    assert output.read_text().count(str(Path.cwd())) == 1 and "~/crashes" in output.read_text()


def test_values_are_written_as_they_were_typed(project):
    def typed(value):
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return {key: typed(each) for key, each in items}
        return value, isinstance(value, Unquoted)

    (file := project / "p.yaml").write_text(
        """
        name: no
        model: m.onnx
        sample:
          a: &shared [1, "1", 1e5, "1e5", 007, NaN, "null", true, '', "día\\n\\u2028", ~, 1:30]
          "1.10": *shared
          blob: [!!binary /9j/4AA=]
        stages: [{until: 1.10}, {<<: {timeout: 1m}, name: "off"}]
        """
    )
    output = rewritten(file, project / "new.yaml")
    assert typed(YamlFile(output).data) == typed(YamlFile(file).data)
