import numpy as np
import pytest

from stageline.pipeline import ConfigError, InputError
from tests.support.serving import build, stageline, write_config

TEXT = """g (float[N] x, float[1] gain, float[1] bias) => (y)
    { twice = Add(gain, gain) a = Mul(x, twice) b = Add(a, bias) y = Add(b, gain) }"""


@pytest.fixture
def config(model):
    path = model(TEXT, gain=np.float32([2]), bias=np.float32([100]))
    return {"model": str(path), "stages": [{"until": "a"}, {}], "sample": {"gain": [7.0]}}


def test_a_default_that_the_sample_names_can_be_replaced_for_every_reader(start, config, tmp_path):
    build(file := write_config(tmp_path, config), bundle := tmp_path / "p.stageline")
    for pipeline in start(config), start(bundle):
        assert [each["name"] for each in pipeline.describe()["inputs"]] == ["x", "gain"]
        results = pipeline.stream([{"x": [1.0]}, {"x": [1.0], "gain": [3.0]}, {"x": [1.0]}])
        assert [each[0] for each in results] == [106, 109, 106]
        with pytest.raises(InputError, match="takes no input 'bias'"):
            pipeline.infer({"x": [1.0], "bias": [0.0]})
    assert stageline("verify", file).returncode == 0


def test_a_default_too_large_to_travel_is_refused(start, model):
    path = model("g (float[N] x, float[K] w) => (y) { y = Add(x, w) }", w=np.ones(1 << 19, "f"))
    with pytest.raises(ConfigError, match="up to 1 MiB"):
        start({"model": path, "sample": {"w": [1.0]}})
