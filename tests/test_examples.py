import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.serving import build, write_config

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def run(tmp_path):
    """In a copy of the folder, since examples write their models beside themselves."""
    built = shutil.ignore_patterns("*.onnx", "smollm2-135m")
    shutil.copytree(Path(__file__).parents[1] / "examples", tmp_path / "examples", ignore=built)

    def lines(name):
        command, wide = [sys.executable, tmp_path / "examples" / name], {"COLUMNS": "200"}
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | wide)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return lines


def test_the_demo_matches_each_sentence_and_stops_its_server(hub, run):
    hub(MINILM)
    shown = run("demo.py")
    for pair in ("password", "login"), ("rain", "Showers"), ("puppy", "dogs"), ("back", "12 of 12"):
        assert any(all(word in line for word in pair) for line in shown), shown
    assert "The server stopped with status 0." in shown


def test_the_demos_bundle_brings_its_tokenizer(hub, start, tmp_path, monkeypatch):
    hub(MINILM)
    examples = Path(__file__).parents[1] / "examples"
    fresh = shutil.copytree(examples, tmp_path / "fresh", ignore=shutil.ignore_patterns("*.json"))
    keys = {"stages": [{"python": "steps.py:tokenize"}], "sample": {"text": ["a"]}}
    bundle = build(write_config(fresh, keys), tmp_path / "m.stageline")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert start(bundle).infer({"text": ["hello world"]})[0].tolist() == [[101, 7592, 2088, 102]]


def test_a_portrait_of_an_admiral_shows_a_uniform(hub, run):
    hub("hf://microsoft/resnet-50/config.json")
    assert "military uniform" in " ".join(run("classify.py"))


def test_the_chain_finds_each_topic(hub, run):
    hub(MINILM)
    topics = [line.split()[0] for line in run("chain.py")]
    assert topics == ["weather", "cooking", "computers", "travel"]


def test_the_custom_operator_computes_its_formula(run):
    assert run("custom.py")[0].endswith(": -0.036 -0.119 0.000 0.881 1.964")


def test_the_search_ranks_the_answer_above_what_only_shares_its_words(hub, run):
    hub("hf://cross-encoder/ms-marco-MiniLM-L6-v2/config.json")
    best = run("search.py")[1::4]
    for line, word in zip(best, ["inhabitants", "Celsius", "8,849", "dancing"], strict=True):
        assert word in line


def test_the_video_ends_with_boxes_around_the_admiral_and_her_tie(hub, run, tmp_path):
    hub("hf://facebook/detr-resnet-50/config.json")
    *frames, _ = run("video.py")
    assert len(frames) < 60 and frames[-1].startswith("frame  59")
    assert "person (military uniform)" in frames[-1] and "tie (" in frames[-1]
    assert (tmp_path / "examples" / "boxes.png").stat().st_size
