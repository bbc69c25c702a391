"""Nodes that a GPU cannot run, between those that it can."""

from contextlib import closing

import numpy as np
import pytest

from stageline.pipeline import ConfigError
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same, floats, reference
from tests.support.observe import metric

ODD = """g (float[N,3] x) => (y, z) {
    a = Add(x, x)  odd = Hardmax(a)  b = Add(odd, a)  y = Add(b, x)  z = Add(odd, odd) }"""

MODELS = {
    "one odd node": (ODD, 1),
    "only odd nodes": ("g (float[N,3] x) => (y) { y = Hardmax(x) }", 1),
    "shapes from data": (
        """g (float[N,3] x) => (y) { r = Relu(x)  at = NonZero(r)  s = Shape(at)
        ones = ConstantOfShape<value = int64[1] {1}>(s)  y = Add(at, ones) }""",
        1,
    ),
    "a bound from data": (
        """g (float[N,3] x) => (y) <int64[1] zero = {0}> { top = ArgMax(x)
        end = ReduceMax<axes=[1], keepdims=0>(top)  y = Slice(x, zero, end) }""",
        0,
    ),
    "a branch": (
        """g (float[N,3] x) => (y) <float zero = {0}> { a = Add(x, x)  s = ReduceSum<keepdims=0>(a)
        c = Greater(s, zero)
        b = If(c) <then_branch = t () => (p) { p = Neg(a) },
            else_branch = e () => (q) { q = Abs(x) }>
        y = Add(b, a) }""",
        1,
    ),
    "a sequence": (
        """g (float[N,3] x) => (y) <int64 last = {-1}> { a = Add(x, x)  parts = SplitToSequence(a)
        b = Add(a, a)  more = SequenceInsert(parts, b)
        c = SequenceAt(more, last)  y = Add(c, c) }""",
        4,
    ),
    "float64": (
        "g (float[N,3] x) => (y) { d = Cast<to=11>(x) e = Exp(d) f = Cast<to=1>(e) y = Add(f, x) }",
        3,
    ),
    "odd nodes on shapes and weights": (
        """g (float[N,3] x) => (y, e) <float[1,3] w = {1, 3, 2}> { h = Hardmax(w)  y = Add(x, h)
        s = Shape(x)  d = Cast<to=11>(s)  e = Sqrt(d) }""",
        0,
    ),
    "a function": (
        """g (float[N,3] x) => (y) { y = local.twice(x) }
        <domain: "local", opset_import: ["": 17]> twice (v) => (w) { w = Add(v, v) }""",
        0,
    ),
}


@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_the_rest_stays_captured(kind, name, model):
    text, cpu_nodes = MODELS[name]
    path = model(text)
    with closing(Loaded(kind, path)) as stage:
        for rows, seed in (4, 1), (4, 2), (9, 3), (4, 5), (4, 1):
            feeds = {"x": floats(rows, 3, seed=seed)}
            assert_same(stage(feeds), reference(path, feeds))
    assert len(stage.stage.on_cpu) == cpu_nodes
    assert stage.modes[-1] == ("eager" if name == "shapes from data" else "replay")


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_a_random_node_is_drawn_anew_and_once_for_each_run(kind, model, caplog):
    text = "g (float[9] x) => (y, z) { r = RandomNormalLike(x)  y = Add(r, r)  z = Add(y, r) }"
    with closing(Loaded(kind, model(text))) as stage:
        (y, z), (again, _) = (stage({"x": floats(9)}) for _ in range(2))
    np.testing.assert_allclose(z, 1.5 * y, rtol=1e-6)
    assert (y != again).all()
    assert caplog.text == ""


@pytest.mark.opencl
def test_a_pipeline_counts_them_and_says_so_once(model, start, caplog):
    path = model(ODD)
    pipeline = start({"model": path, "stages": [{"device": "opencl", "replicas": 2}]})
    request = {"x": floats(1, 3)}
    assert_same(pipeline.infer(request), reference(path, request))
    assert pipeline.describe()["stages"][0]["cpu_nodes"] == 1
    assert metric(pipeline.metrics(), "requests_total", status="ok") == 1
    assert caplog.text.count("1 node(s) on the CPU") == caplog.text.count("Hardmax node 'odd'") == 1


@pytest.mark.opencl
def test_a_strict_pipeline_refuses_them(model, start):
    stage = {"name": "gpu", "device": "opencl", "strict": True}
    with pytest.raises(ConfigError, match=r"'gpu' \(opencl:0\): cannot run the Hardmax node 'odd'"):
        start({"model": model(ODD), "stages": [stage]})
