"""Separate models as one pipeline."""

import pytest

from stageline.pipeline import ConfigError
from tests.models import write

MODELS = {
    "pair": "g (float[N] x) => (minus, twice) { minus = Neg(x) twice = Add(x, x) }",
    "again": "g (float[N] minus) => (float[N] twice) { twice = Add(minus, minus) }",
    "sub": "g (float[N] twice, float[N] b) => (float[N] y) { y = Sub(twice, b) }",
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


@pytest.mark.parametrize(
    ("stages", "keys", "message"),
    [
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
