"""Separate models as one pipeline."""

import pytest

from stageline.pipeline import ConfigError
from tests.support.models import lookup_config, write

MODELS = {
    "pair": "g (float[N] x) => (minus, twice) { minus = Neg(x) twice = Add(x, x) }",
    "again": "g (float[N] minus) => (float[N] twice) { twice = Add(minus, minus) }",
    "sub": "g (float[N] twice, float[N] b) => (float[N] y) { y = Sub(twice, b) }",
    "neg": "g (float[N] x) => (float[N] minus) { minus = Neg(x) }",
    "square": "g (float[N] x) => (float[N] twice) { twice = Mul(x, x) }",
    "join": "g (float[N] minus, float[N] twice) => (float[N] y) { y = Add(minus, twice) }",
    "through": "g (float[N] x) => (float[N] x, float[N] minus) { minus = Neg(x) }",
    "whole": "g (int64[N] i) => (int64[N] j) { j = Neg(i) }",
}


@pytest.fixture
def chain(start, tmp_path):
    def started(stages, **keys):
        listed = [
            {"name": name, "model": write(tmp_path / f"{name}.onnx", MODELS[name]), "inputs": wires}
            for name, wires in stages.items()
        ]
        return start({"stages": listed, **keys})

    return started


def test_an_input_takes_the_latest_output_of_its_name_or_else_the_callers(chain):
    pipeline = chain({"pair": {}, "again": {}, "sub": {}})
    assert [spec["name"] for spec in pipeline.describe()["inputs"]] == ["x", "b"]
    assert pipeline.infer({"x": [3.0], "b": [1.0]})["y"] == -7


def test_inputs_and_outputs_can_be_wired_by_name(chain):
    pipeline = chain(
        {"pair": {"x": "input.1"}, "again": {}, "sub": {"twice": "pair.twice", "b": "input.1"}},
        outputs={"score": "sub.y", "early": "pair.minus"},
    )
    assert dict(pipeline.infer({"input.1": [3.0]})) == {"score": 3, "early": -3}


def wires(pipeline):
    return {stage["name"]: stage["inputs"] for stage in pipeline.describe()["stages"]}


BOTH = {"outputs": {"a": "neg.minus", "b": "square.twice"}}
EITHER = r"'square': input 'x' could mean .*`inputs: {x: x}` or `inputs: {x: neg.minus}`"


@pytest.mark.parametrize(
    ("stages", "keys", "source", "expected"),
    [
        ({"neg": {}, "square": {}}, {}, "neg.minus", {"twice": 9}),
        ({"neg": {}, "square": {"x": "x"}}, BOTH, "x", {"a": -3, "b": 9}),
        ({"through": {}, "square": {}}, {}, "through.x", {"twice": 9}),
    ],
)
def test_wiring_that_can_mean_only_one_thing_runs(chain, stages, keys, source, expected):
    pipeline = chain(stages, **keys)
    assert wires(pipeline)["square"] == {"x": source}
    assert dict(pipeline.infer({"x": [3.0]})) == expected


def test_a_chain_may_be_tapped_where_no_name_is_an_input_of_the_pipeline(chain):
    pipeline = chain({"neg": {"x": "first"}, "square": {}}, **BOTH)
    assert wires(pipeline) == {"neg": {"x": "first"}, "square": {"x": "neg.minus"}}


def test_describe_shows_the_wires_of_a_cut_model(connect, tmp_path):
    expected = {"add": {"i": "i"}, "look": {"next": "add.next"}}
    assert wires(connect(lookup_config(tmp_path))) == expected


def test_a_function_is_held_to_the_same_rule(start, tmp_path):
    (tmp_path / "f.py").write_text("def square(x): return {'twice': x * x}")
    neg = {"name": "neg", "model": write(tmp_path / "neg.onnx", MODELS["neg"])}
    square = {"name": "square", "python": f"{tmp_path}/f.py:square"}
    with pytest.raises(ConfigError, match=EITHER):
        start({"stages": [neg, square], "sample": {"x": [1.0]}} | BOTH)


@pytest.mark.parametrize(
    ("stages", "keys", "message"),
    [
        ({"neg": {}, "square": {}}, BOTH, EITHER),
        ({"neg": {}, "square": {}, "join": {}}, {}, EITHER),
        ({"neg": {}, "square": {}, "sub": {"b": "neg.minus"}}, {}, EITHER),
        ({"neg": {"x": "first"}, "square": {}, "sub": {"b": "x"}}, BOTH, EITHER),
        ({"neg": {}, "square": {"x": "nge.minus"}}, {}, "no earlier stage; .*'neg.minus'"),
        ({"pair": {"xx": "a"}}, {}, "has no input 'xx'; did you mean 'x'"),
        ({"pair": {}, "sub": {"b": "pair.minas"}}, {}, "no output 'minas'; did you mean 'minus'"),
        ({"again": {}, "whole": {}}, {}, r"must be int64\[N\], but would get 'twice'"),
        ({"pair": {}, "whole": {"i": "x"}}, {}, "would get 'x', which is float32"),
        ({"pair": {}}, {"outputs": {"y": "piar.minus"}}, "did you mean 'pair.minus'"),
    ],
)
def test_a_wire_that_cannot_work_is_refused(chain, stages, keys, message):
    with pytest.raises(ConfigError, match=message):
        chain(stages, **keys)
