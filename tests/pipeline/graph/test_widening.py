"""A float16 model gives the same whole, cut or on a GPU, also where inner values pass 65,504."""

from contextlib import closing

import numpy as np
import onnx
import pytest

from stageline.pipeline.core.cores import any_cpu
from stageline.pipeline.core.plan import Part
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.stages.segments import SegmentedStage
from stageline.pipeline.stages.stage import ArrayOutputs
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same, reference
from tests.support.parts import at_every_cut

X = np.float16([[3, 400], [600, 800]])
WEIGHTS = {"up": np.float16(np.eye(2) * 512), "down": np.float16(np.eye(2) / 512)}
HALF = "g (float16[N,2] x) => "

# Each has a model, and what that gives for X.
CASES = {
    "a norm": (
        "(y) { s = Mul(x, x) t = ReduceSum(s) r = Sqrt(t) y = Div(x, r) }",
        [np.float16(X / np.linalg.norm(np.float32(X)))],
    ),
    "products": ("(y) { a = MatMul(x, up) b = Add(a, a) y = MatMul(b, down) }", [2 * X]),
    "a node that a GPU leaves to the CPU": (
        '(y) { a = MatMul(x, up) b = Einsum<equation="ij,jk->ik">(a, down) y = Neg(b) }',
        [-X],
    ),
    "a contrib operator": (
        "(y) { a = MatMul(x, up) b = com.microsoft.FastGelu(a) y = MatMul(b, down) }",
        [X],
    ),
    "a view": ("(y) { s = Mul(x, x) t = Transpose(s) y = Sqrt(t) }", [X.T]),
    "an output that is read too": (
        "(s, y) { s = Mul(x, x) y = Sqrt(s) }",
        [np.float16([[9, np.inf], [np.inf, np.inf]]), X],
    ),
    "casts around it": (
        """(y) { f = Cast<to=1>(x) g = Mul(f, f) h = CastLike(g, x) n = Neg(h)
        y = Cast<to=1>(n) }""",
        [-(np.float32(X) ** 2)],
    ),
    "casts there and back, which round": (
        """(y) <float nudge = {0.0001}> { f = Cast<to=1>(x) g = Add(f, nudge) h = Cast<to=10>(g)
        t = Transpose(h) y = Cast<to=1>(t) }""",
        [np.float32(X.T)],
    ),
    "weights that are computed": (
        "(y) { w = Mul(up, up) a = MatMul(x, w) b = MatMul(a, down) y = MatMul(b, down) }",
        [X],
    ),
    "a function": (
        """(y) { a = local.square(x) y = Sqrt(a) }
        <domain: "local", opset_import: ["": 17]> square (v) => (w) {
        one = Constant<value = float16 {15360}>() u = Mul(v, one) w = Mul(u, v) }""",
        [X],
    ),
    "a branch that ONNX Runtime inlines": (
        """(y) <bool c = {1}> { s = Mul(x, x)
        b = If(c) <then_branch = t () => (float16[N,2] p) { p = Identity(s) },
                   else_branch = e () => (float16[N,2] q) { q = Neg(s) }>
        y = Sqrt(b) }""",
        [X],
    ),
    "a branch with a constant and a sequence, which stay in float16": (
        """(y) { s = Mul(x, x) r = Sqrt(s) n = Size(x) c = Cast<to=9>(n)
        b = If(c) <then_branch = t () => (float16[N,2] p) { p = Neg(r) },
                   else_branch = e () => (float16[N,2] q) {
                       k = Constant<value = float16 {0}>()  q = Add(r, k) }>
        l = SequenceConstruct(b) j = ConcatFromSequence<axis=0>(l) y = Add(j, j) }""",
        [-2 * X],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_no_cut_changes_the_result(model, name):
    text, expected = CASES[name]
    path = model(HALF + text, **WEIGHTS)
    for outputs in [reference(path, {"x": X}), *at_every_cut(path, {"x": X})]:
        assert_same(outputs, expected, 0)


@pytest.mark.parametrize("name", CASES)
def test_a_part_may_be_widened_again_when_it_loads(model, name):
    def in_segments(path, feeds):
        part = Part(path, [*feeds], [value.name for value in onnx.load(path).graph.output])
        with closing(SegmentedStage(part, any_cpu(), driver=None)) as stage:
            stage.run([*feeds.values()], kept := ArrayOutputs())
        return kept.arrays

    text, expected = CASES[name]
    for outputs in at_every_cut(model(HALF + text, **WEIGHTS), {"x": X}, in_segments):
        assert_same(outputs, expected, 0)


@pytest.mark.parametrize("kind", GPU_KINDS)
def test_no_gpu_changes_the_result(model, kind):
    for name in (
        "a norm",
        "a node that a GPU leaves to the CPU",
        "casts there and back, which round",
    ):
        text, expected = CASES[name]
        with closing(Loaded(kind, model(HALF + text, **WEIGHTS))) as stage:
            assert_same(stage({"x": X}), expected, 1e-6)


def test_weights_keep_their_names_and_float16(model, start):
    path = model(HALF + CASES["products"][0], **WEIGHTS)
    pipeline = start({"model": path, "stages": [{"until": "a"}, {}]})
    assert_same(pipeline.infer({"x": X}), [2 * X], 0)
    pipeline.load_params({"down": WEIGHTS["down"] / 2})
    assert_same(pipeline.infer({"x": X}), [X], 0)


def test_one_cpu_stage_gets_the_nodes_as_they_are(model, start):
    pipeline = start({"model": model(HALF + CASES["products"][0], **WEIGHTS)})
    nodes = onnx.load(pipeline._engine.plan.stages[0].part.path).graph.node
    assert [node.op_type for node in nodes] == ["MatMul", "Add", "MatMul"]


def test_a_table_that_is_only_looked_up_stays_small(model):
    path = model(
        "g (int64[N] i) => (y) { a = Gather(table, i) y = MatMul(a, up) }",
        table=np.zeros((100, 2), np.float16),
        **WEIGHTS,
    )
    graph = load_model(str(path)).widened().graph
    weights = {value.name: size for value, size in graph.weights_of(graph.nodes).items()}
    assert weights == {"table": 200 * 2, "up": 4 * 4}
