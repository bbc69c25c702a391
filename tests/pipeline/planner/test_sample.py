import numpy as np
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.planner.sample import Sampler
from tests.support.models import floats

SPECS = [
    TensorSpec("ids", np.dtype("int32"), ("batch", "length")),
    TensorSpec("mask", np.dtype("bool"), ("batch", "length")),
]


def make_sample(specs, shapes, given=None):
    return Sampler(shapes, given).whole(specs)


def test_what_is_given_for_one_input_carries_over_to_the_others(tmp_path):
    assert make_sample(SPECS, {"ids": (4, 9)})["mask"].shape == (4, 9)
    np.savez(tmp_path / "s.npz", ids=[[5, 6, 7]])
    sample = make_sample(SPECS, {}, tmp_path / "s.npz")
    assert (sample["ids"].tolist(), sample["mask"].shape) == ([[5, 6, 7]], (1, 3))


def test_text_from_a_yaml_file_takes_the_inputs_type():
    sample = make_sample(SPECS, {}, {"ids": [["7", "8"]], "mask": [["true", "false"]]})
    assert (sample["ids"].tolist(), sample["mask"].tolist()) == ([[7, 8]], [[True, False]])


@pytest.mark.parametrize(
    ("shapes", "given", "message"),
    [
        ({"id": (1, 2)}, None, "shapes: .*did you mean 'ids'"),
        ({"ids": (1,)}, None, r"shapes: .*must be int32\[batch, length\], not \[1\]"),
        ({"ids": (10**9, 10**9)}, None, "too large"),
        ({}, {"ids": [["one"]]}, "sample: .*holds 'one'"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(shapes, given, message):
    with pytest.raises(ConfigError, match=message):
        make_sample(SPECS, shapes, given)


def test_a_wrong_guess_stops_measuring_but_not_a_pipeline_with_named_cuts(model, start, caplog):
    path = model("g (float[N,K] x) => (y) { a = Neg(x) y = MatMul(a, w) }", w=floats(5, 2))
    with pytest.raises(ConfigError, match=r"fails when measured .*`shapes`"):
        start({"model": path, "devices": ["cpu", "cpu"]})
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    assert "`shapes`" in caplog.text
    assert pipeline.infer({"x": floats(3, 5)})[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("shapes", "lengths"),
    [
        ({}, [64, 33, 32, 32]),
        ({"ids": (1, 3), "cache": (1, 0)}, [3, 1, 3, 0]),
        ({"mask": (1, 10), "ids": (1, 3)}, [10, 8, 3, 7]),
        ({"mask": (1, 10)}, [10, 10, 1, 9]),
    ],
)
def test_a_dimension_that_is_named_as_a_sum_is_that_sum(shapes, lengths):
    names = {"mask": "past + new", "step": "past+1", "ids": "new", "cache": "past"}
    specs = [TensorSpec(name, np.dtype("int64"), ("batch", size)) for name, size in names.items()]
    assert [array.shape[1] for array in make_sample(specs, shapes).values()] == lengths
