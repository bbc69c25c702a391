import os

import numpy as np
import pytest

from stageline.pipeline import ConfigError, InputError, StageError
from tests.support.observe import eventually
from tests.support.serving import build

STEPS = """
import sys
import numpy as np
from neighbour import SCALE

def count(text, ignored=None):
    if "boom" in text:
        raise KeyError("boom")
    if "exit" in text:
        sys.exit(3)
    if "long" in text:
        raise GeneratorExit("x" * 1_000_000)
    if "drift" in text:
        return {"other": [1]}
    assert text.dtype == object and type(text[0]) is str
    return {"x": np.float32([len(each) * SCALE for each in text]), "batch": [len(text)] * len(text)}

def label(y, text=()):
    y += 1  # its arguments are its own
    return {"label": [f"{word}={value:g}" for word, value in zip(text, y)]}

def double(x):
    return {"x": x * 2}

def bare(text):
    return text

def anything(**inputs):
    return inputs
"""


@pytest.fixture
def steps(tmp_path):
    (tmp_path / "neighbour.py").write_text("SCALE = 10")
    (tmp_path / "steps.py").write_text(STEPS)
    return lambda name: {"name": name, "python": f"{tmp_path}/steps.py:{name}"}


@pytest.fixture
def around(steps, model):
    path = model("g (float[N] x) => (float[N] y) { a = Neg(x) y = Add(a, a) }")
    stages = [steps("count"), {"name": "one", "until": "a"}, {"name": "two"}, steps("label")]
    return {"model": str(path), "stages": stages, "sample": {"text": ["hello"]}}


def test_functions_stand_before_and_after_a_cut_model(connect, around):
    del around["stages"][1]["until"]  # so the model is measured on what the function returns
    pipeline = connect(around | {"outputs": {"label": "label.label", "y": "two.y"}})
    assert pipeline.describe()["inputs"] == [{"name": "text", "dtype": "str", "shape": [None]}]
    result = pipeline.infer({"text": ["día", ""]})
    assert (result["label"].tolist(), result["y"].tolist()) == (["día=-59", "=1"], [-60, 0])


def test_functions_leave_the_cores_to_the_model(start, around):
    around["stages"][1:3] = [{}]
    plan = start(around)._engine.plan
    assert [stage.replicas[0].threads for stage in plan.stages][::2] == [1, 1]
    assert plan.stages[1].replicas[0].cores == sorted(os.sched_getaffinity(0))


def test_an_exception_reaches_the_caller_with_its_stage_and_fails_alone(connect, around):
    pipeline = connect(around)
    for word, message in [
        ("boom", r"KeyError: 'boom' \(steps.py:8\)"),
        ("exit", "SystemExit: 3"),
        ("long", r"GeneratorExit: x+ \(steps.py:12\)"),
        ("drift", r"returned \['other'\], but for the sample \['x', 'batch'\]"),
    ]:
        with pytest.raises(StageError, match=f"stage 'count'.*{message}") as failure:
            pipeline.infer({"text": [word]})
        assert failure.value.stage == "count"
    assert pipeline.infer({"text": ["a"]})[0] == "a=-19"


def test_with_batching_a_function_gets_whole_batches(start, steps):
    keys = {"sample": {"text": ["a"]}, "batching": {"max_size": 3, "max_wait": "1h"}}
    with pytest.raises(ConfigError, match="'batch' changes with the other rows"):
        start({"stages": [steps("count")], **keys})
    pipeline = start({"stages": [steps("count")], "outputs": {"x": "count.x"}, **keys})
    items = [{"text": [word]} for word in ("a", "boom", "ccc")]
    first, failed, last = pipeline.stream(items, return_errors=True)
    assert (first[0], type(failed), last[0]) == (10, StageError, 30)


@pytest.mark.parametrize(
    ("written", "dtype"), [("[1, 2]", "int64"), ("[1, 2.5]", "float32"), ('["1", a]', "str")]
)
def test_a_sample_in_yaml_gives_a_function_its_input_type(start, steps, tmp_path, written, dtype):
    text = f"sample: {{x: {written}}}\nstages: [{{python: steps.py:double}}]"
    (tmp_path / "p.yaml").write_text(text)
    assert start(tmp_path / "p.yaml").describe()["inputs"][0]["dtype"] == dtype


@pytest.mark.parametrize(
    ("name", "sample", "message"),
    [
        ("cuont", {"text": ["a"]}, "no function or class 'cuont'; did you mean 'count'"),
        ("count", {"txt": ["a"]}, "no value for 'text'; did you mean 'txt'"),
        ("count", {"text": ["boom"]}, "stage 'count' fails on the sample: KeyError"),
        ("bare", {"text": ["a"]}, "return a dict of arrays"),
        ("anything", {"text": ["a"]}, "give each input its own name"),
    ],
)
def test_a_function_that_cannot_work_is_refused_at_the_start(start, steps, name, sample, message):
    with pytest.raises(ConfigError, match=message):
        start({"stages": [steps(name)], "sample": sample})


GROWN = """
import logging, os

class Counter:
    def __init__(self, start, names=()):
        logging.getLogger("mine").info("set up with %s", names)
        self.count, self.names = start, list(map(repr, names))

    def __call__(self, x, step=1):
        self.count += int(step)
        logging.warning("100% of " + str(x))
        return {"count": self.count, "names": self.names or [""], "x": x if len(x) else 0}

def scale(x, by, plus=0):
    return {"y": x * by + plus}

class Silent:
    pass
"""


def grown(folder, name, **keys):
    (folder / "grown.py").write_text(GROWN)
    return {"stages": [{"python": f"{folder}/grown.py:{name}", **keys}], "sample": {"x": [1]}}


def test_a_class_is_set_up_once_with_its_params_as_they_were_typed(start, tmp_path):
    grown(tmp_path, "Counter")
    (path := tmp_path / "p.yaml").write_text(
        "sample: {x: [1]}\nstages:\n- python: grown.py:Counter\n"
        "  params: {start: 10, names: [0.5, '0.5', 1e-3, true, no, 010, null, {0: -1}]}"
    )
    for source in path, build(path, tmp_path / "p.stageline"):
        pipeline = start(source)
        first, second = (pipeline.infer({"x": [1]}) for _ in range(2))
        assert (first["count"], second["count"]) == (12, 13)  # after one warm-up
        assert " ".join(first["names"]) == "0.5 '0.5' 0.001 True 'no' '010' None {0: -1}"


@pytest.mark.parametrize(
    ("name", "params", "problem"),
    [
        ("Counter", {}, "needs 'start'; give that under `params`"),
        ("Counter", {"start": 1, "nams": []}, "did you mean 'names'"),
        ("Counter", {"start": 1, "names": 5}, r"TypeError.*grown.py:7"),
        ("scale", {"buy": 2}, "did you mean 'by'"),
        ("Silent", {}, "needs a method `__call__`"),
        ("scale", {"by": {1, 2}}, "expected text, numbers"),
    ],
)
def test_wrong_params_are_explained(start, tmp_path, name, params, problem):
    with pytest.raises(ConfigError, match=problem):
        start(grown(tmp_path, name, params=params))


def test_an_input_with_a_default_may_be_left_out_unless_another_stage_needs_it(connect, tmp_path):
    config = grown(tmp_path, "scale", params={"by": 2}) | {"sample": {"x": [1, 2], "plus": 5}}
    pipeline = connect(config | {"batching": {}})
    assert [each.get("optional") for each in pipeline.describe()["inputs"]] == [None, True]
    results = pipeline.stream([{"x": [1]}, {"x": [1], "plus": 7}, {"x": [2]}])
    assert [each[0] for each in results] == [2, 9, 4]
    config["stages"] += [config["stages"][0] | {"params": {}, "inputs": {"by": "plus"}}]
    with pytest.raises(InputError, match="no value for input 'plus'"):
        connect(config).infer({"x": [1]})


def test_the_rank_of_an_output_is_not_promised(start, tmp_path):
    pipeline = start(grown(tmp_path, "Counter", params={"start": 0}))
    assert [each["shape"] for each in pipeline.describe()["outputs"]] == [None] * 3
    assert pipeline.infer({"x": np.arange(0)})["x"].shape == ()


@pytest.mark.parametrize("hosted", [False, True])
def test_its_log_is_the_pipelines(start, serve_worker, tmp_path, caplog, hosted):
    config = grown(tmp_path, "Counter", params={"start": 0, "names": ["a"]})
    caplog.set_level("INFO", "stageline")
    start(serve_worker("--allow-python").hosting(config, 0) if hosted else config).infer({"x": [7]})

    def lines():
        own = (each for each in caplog.records if each.name == "stageline.stage")
        return [(each.levelname, each.getMessage().split("): ")[1]) for each in own]

    eventually(lambda: len(lines()) == 3)
    assert lines()[::2] == [("INFO", "set up with ['a']"), ("WARNING", "100% of [7]")]
