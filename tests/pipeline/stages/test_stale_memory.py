"""Requests share a GPU stage's working memory, and none may see what another left there."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import floats

pytestmark = pytest.mark.parametrize("kind", GPU_KINDS)

# Each output has elements, although `x` and `image` may have none.
FROM_NOTHING = """g (float[2,N] x, float[2,2] z, float[1,1,N] image) => (
    joined, padded, total, top, product, attended, convolved, sliced) {
    joined = Concat<axis=1>(x, z)
    padded = Pad(x, pads)
    total = ReduceSum(x, one)
    top = ReduceMax<axes=[1]>(x)
    t = Transpose(x)
    product = MatMul(x, t)
    scores = MatMul(z, x)  shares = Softmax(scores)  attended = MatMul(shares, t)
    convolved = Conv<pads=[2,2]>(image, w)
    sliced = Slice(joined, far_below, far_above, one) }"""


def test_outputs_that_come_from_empty_inputs_are_written(kind, model):
    path = model(
        FROM_NOTHING,
        pads=np.array([0, 1, 0, 1]),
        one=np.array([1]),
        far_below=np.array([-99]),
        far_above=np.array([99]),
        w=floats(2, 1, 3),
    )
    z, zeros = floats(2, 2), np.zeros((2, 2))
    top, convolved = np.full((2, 1), -np.inf), np.zeros((1, 2, 2))
    expected = [z, zeros, zeros[:, :1], top, zeros, zeros, convolved, z]
    with closing(Loaded(kind, path)) as stage:
        for _ in "capture", "replay":
            stage({"x": floats(2, 900), "z": z + 1, "image": floats(1, 1, 900)})
            found = stage({"x": floats(2, 0), "z": z, "image": floats(1, 1, 0)})
            for ours, right in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours, np.float32(right), strict=True)


@pytest.mark.parametrize(
    ("body", "x", "problem"),
    [
        ("Concat<axis=1>(x, z)", (0, 5), "cannot join"),
        ("Gather(x, i)", (0, 2), "out of bounds"),
        ("Gather(x, i)", (1, 2), "out of bounds"),
        ("GatherND(x, i)", (1, 2), "out of bounds"),
        ("MatMul(z, x)", (0, 2), "cannot multiply"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(kind, body, x, problem, model):
    path = model(f"g (float[?,?] x, float[2,2] z, int64[2] i) => (y) {{ y = {body} }}")
    others = {"z": floats(2, 2), "i": np.array([1, 0])}
    with closing(Loaded(kind, path)) as stage:
        stage({"x": floats(2, 2), **others})
        with pytest.raises((ValueError, IndexError), match=problem):
            stage({"x": floats(*x), **others})
