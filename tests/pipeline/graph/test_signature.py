import numpy as np
import pytest

from stageline.pipeline import InputError
from stageline.pipeline.core.arrayfile import write_arrays
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.planner.sample import Sampler
from tests.support.models import floats, write


@pytest.fixture
def door(model, start):
    """Gives a function that sends arrays of some shapes through the pipeline's signature."""

    def opened(text, opset=17, **keys):
        pipeline = start({"model": model(text, opset=opset), **keys})
        names = [spec["name"] for spec in pipeline.describe()["inputs"]]
        return lambda *shapes: pipeline._engine.version.signature.check_all(
            {name: floats(*shape) for name, shape in zip(names, shapes, strict=True)}
        )

    return opened


def test_a_cache_for_another_batch_is_refused_across_a_cut(door):
    send = door(
        "g (float[batch,length,4] x, float[batch,length,4] bias, float[batch,2,length,2] past)"
        " => (float[batch,2,total,2] y) <int64[2] heads = {2, 2}>"
        "{ h = Add(x, bias) r = Relu(h) s = Shape<end=2>(r) t = Concat<axis=0>(s, heads)"
        "  k = Reshape(r, t) new = Transpose<perm=[0,2,1,3]>(k) y = Concat<axis=2>(past, new) }",
        stages=[{"until": "r"}, {}],
    )
    for cached in 0, 3, 9:  # the exporter's one name for two lengths
        send((2, 3, 4), (2, 3, 4), (2, 2, cached, 2))
    send((1, 3, 4), (5, 1, 4), (5, 2, 0, 2))  # broadcast
    with pytest.raises(InputError, match=r"'past' .* \[0, 2, 9, 2\].* Concat .* 'batch' in both"):
        send((1, 3, 4), (1, 3, 4), (0, 2, 9, 2))
    with pytest.raises(InputError, match=r"'x' .* 'bias' .* Add needs one size for 'length'"):
        send((1, 3, 4), (1, 2, 4), (1, 2, 0, 2))


def test_only_the_axes_that_a_product_lines_up_must_agree(door):
    send = door(
        "g (float[n,n] a, float[n,n] b, float[n] c) => (float[n,n] y, float[n] z)"
        "{ y = MatMul(a, b) z = Neg(c) }",
        shapes={"a": [2, 2]},
    )
    send((2, 3), (3, 4), (5,))
    with pytest.raises(InputError, match="MatMul needs one size for 'n'"):
        send((2, 3), (1, 4), (5,))


def test_strings_keep_their_last_nul(tmp_path, connect):
    (tmp_path / "steps.py").write_text("def mark(s):\n    return {'t': [x + '!\\0' for x in s]}\n")
    path = write(tmp_path / "m.onnx", "g (string[N] x) => (string[N] s) { s = Identity(x) }")
    stages = [{"model": str(path)}, {"python": f"{tmp_path}/steps.py:mark"}]
    pipeline = connect({"stages": stages, "sample": {"x": ["a"]}})
    assert pipeline.infer({"x": ["z\0", ""]})[0].tolist() == ["z\0!\0", "!\0"]


def test_a_sample_keeps_its_last_nul():

    sampler = Sampler({}, {"x": ["z\0"]})
    assert sampler.spec("x") == (spec := TensorSpec("x", np.dtype(object), (None,)))
    assert sampler.whole([spec])["x"].tolist() == ["z\0"]


def test_a_file_that_would_lose_a_nul_is_not_written(tmp_path):
    with pytest.raises(OSError, match="'y' has a string that ends in NUL"):
        write_arrays(tmp_path / "out.npz", {"y": np.array(["z\0"], object)})
    assert not (tmp_path / "out.npz").exists()


def test_a_mask_of_another_length_is_refused_in_an_old_export(door):
    """The positions hide the length from inference, and so does a Reshape of this opset."""
    send = door(
        "g (float[b,t] x, float[b,t] mask) => (float[b,t] y) <int64[1] one = {1}, int64[1] two ="
        " {2}, int64[1] zero = {0}, float[4] positions = {1, 2, 3, 4}>"
        "{ s = Shape(x) n = Slice(s, one, two) p = Slice(positions, zero, n) h = Add(x, p)"
        "  z = Shape(h) r = Reshape(h, z) y = Mul(r, mask) }",
        opset=11,
        shapes={"x": [1, 3]},
    )
    send((2, 3), (1, 3))
    with pytest.raises(InputError, match="Mul needs one size for 't'"):
        send((2, 3), (2, 4))
