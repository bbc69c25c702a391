"""Arithmetic on shapes, which a GPU stage does on the host."""

import pytest

from tests.pipeline.kernels.cases import case, run_together
from tests.support.backends import GPU_KINDS


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_elementwise_arithmetic_on_shapes_is_right(kind, tmp_path):
    body = """s = Shape(x)  n = Size(x)  twice = Mul(s, two)  less = Sub(twice, n)
        small = Less(s, four)  y1 = Where(small, less, s)  y2 = Not(small)
        f = Cast<to=1>(n)  root = Sqrt(f)  leak = LeakyRelu<alpha=0.5>(root)  y3 = Mul(x, leak)"""
    each = case(body, x=(3, 5), two=2, four=4)
    assert run_together(kind, [each], tmp_path) == ({}, {})
