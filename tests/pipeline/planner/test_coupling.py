import numpy as np
import pytest

from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.graph.coupling.finding import Rows
from stageline.pipeline.planner.coupling import judge_model
from tests.support.models import floats, reference
from tests.test_real_models import resnet_file

WEIGHTS = {
    "w": floats(6, 6),
    "ones": np.ones(6, np.float32),
    "kernel": floats(4, 4, 3),
    "gates": floats(1, 24, 6),
    "far": np.float32(1e30),
    "zero": np.int64(0),
    "one": np.int64(1),
    **{
        name: np.array(values)
        for name, values in {
            "first": [0],
            "second": [1],
            "last": [-1],
            "end": [2**62],
            "before": [-(2**62)],
            "by6": [-1, 6],
            "back": [-1, 4, 6],
            "time_first": [4, -1, 6],
            "sideways": [1, 4, -1],
            "wider": [0, 1, 0, 0, 1, 0],
            "shift": [1, 0, 0, -1, 0, 0],
        }.items()
    },
}
COUNT = "s = Shape(x) n = Gather(s, zero)"
TIME_FIRST = "t = Transpose<perm=[1,0,2]>(x)"


def branch(operator):
    then, otherwise = f"t () => (a) {{ a = {operator}(x) }}", "e () => (b) { b = Abs(x) }"
    return f" y = If(c) <then_branch = {then}, else_branch = {otherwise}>"


# Each computes y from x, which is [N, 4, 6].
INDEPENDENT = [
    "a = Softmax<axis=1>(x) b = CumSum(a, one) y = LayerNormalization(b, ones)",
    "a = Reshape(x, by6) b = MatMul(a, w) c = Softmax(b) y = Reshape(c, back)",
    f"{TIME_FIRST} a = Reshape(t, by6) b = Gemm(a, w) c = Reshape(b, time_first)"
    " y = ReduceMean<axes=[0], keepdims=0>(c)",
    f"{TIME_FIRST} all, h = LSTM<hidden_size=6>(t, gates, gates) y = Squeeze(h, first)",
    "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)",
    'y = Einsum<equation="...ik,...jk->...ij">(x, x)',
    "s = Shape(x) a = ConstantOfShape(s) b = Expand(ones, s) y = Concat<axis=1>(x, a, b)",
    "a = Slice(x, first, end, first) b = Slice(a, last, before, second, last) y = Pad(b, wider)",
    "a = Conv(x, kernel) y = Gather<axis=1>(a, zero)",
    "m = ReduceMax<axes=[0]>(x) s = Shape<start=1>(m) k = ConstantOfShape(s) y = Add(x, k)",
    "k = CastLike(one, x) y = Mul(x, k)",
    "c = Constant<value = bool {0}>()" + branch("Softmax<axis=0>"),
    "a = com.microsoft.BiasGelu(x, ones) y = com.microsoft.SkipLayerNormalization(a, x, ones)",
]
COUPLED = [
    "m = ReduceMax(x) c = Max(m, far) y = Div(x, c)",
    f"{TIME_FIRST} a = Softmax<axis=1>(t) y = Transpose<perm=[1,0,2]>(a)",
    "a = Reshape(x, by6) m = ReduceMean<axes=[0]>(a) y = Sub(x, m)",
    "a = Reshape(x, by6) b = CumSum(a, zero) y = Reshape(b, back)",
    "a = Flatten(x) p = Gemm<transB=1>(a, a) y = ReduceMax<axes=[1]>(p)",
    "a = Flatten(x) p = Gemm<transA=1>(a, a) y = MatMul(a, p)",
    'y = Einsum<equation="aij,bij->aij">(x, x)',
    "a = Gather(x, zero) y = Add(x, a)",
    "y = Slice(x, last, before, first, last)",
    "y = Pad(x, shift)",
    "y = LayerNormalization<axis=0>(x, ones)",
    "all = LSTM<hidden_size=6>(x, gates, gates) y = Squeeze(all, second)",
    "y, scale, zp = DynamicQuantizeLinear(x)",
    f"{COUNT} f = Cast<to=1>(n) y = Div(x, f)",
    f"{COUNT} two = Add(one, one) odd = Mod(n, two) f = Cast<to=1>(odd) y = Mul(x, f)",
    "y = local.Centre(x)",
    "m = ReduceMax<keepdims=0>(x) c = Greater(m, far)" + branch("Neg"),
    "s = Shape(x) n = Gather(s, one) c = Less(n, one)" + branch("Softmax<axis=0>"),
]
IN_DOUBT = [
    "two = Concat<axis=0>(x, x) y, z = Split(two)",
    "a = Reshape(x, sideways) b = Neg(a) y = Reshape(b, back)",
    f"{TIME_FIRST} y = Reshape(t, back)",
    f"{COUNT} r = Range(zero, n, one) y = Gather(x, r)",
    f"{COUNT} r = Range(zero, n, one) a = ArgMax<axis=1, keepdims=0>(x) b = Gather<axis=1>(a, zero)"
    " y = Add(b, r)",
    f"{COUNT} c = Greater(n, eight)" + branch("Neg"),
    "y = Scan <num_scan_inputs = 1, body = b (float[4,6] r) => (float[4,6] o) { o = Neg(r) }> (x)",
    "a, y = MaxPool<kernel_shape=[2]>(x)",
    "a = NonZero(x) y = Transpose(a)",
    "y = Transpose(x)",
]
FUNCTION = """<domain: "local", opset_import: ["": 17]>
    Centre (a) => (b) { m = ReduceMean<axes=[0]>(a) b = Sub(a, m) }"""


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        *((body, Rows.INDEPENDENT) for body in INDEPENDENT),
        *((body, Rows.COUPLED) for body in COUPLED),
        *((body, Rows.IN_DOUBT) for body in IN_DOUBT),
    ],
)
def test_the_axis_that_grows_is_followed(model, body, rows):
    head = "g (float[N,4,6] x) => (y) <int64 eight = {8}>"
    path, x = model(f"{head} {{ {body} }} {FUNCTION}", **WEIGHTS), floats(5, 4, 6)
    assert judge_model(path, {"x": x[:1]}, 16).rows == rows
    (together,) = reference(path, {"x": x})
    if rows == Rows.INDEPENDENT:
        alone = [reference(path, {"x": row[None]})[0][0] for row in x]
        np.testing.assert_allclose(together, alone, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "rows"), [("model", Rows.INDEPENDENT), ("model_quantized", Rows.COUPLED)]
)
def test_minilm_is_independent_unless_it_is_quantized_dynamically(hub, file, rows):
    names = "input_ids", "attention_mask", "token_type_ids"
    path = hub(f"hf://Xenova/all-MiniLM-L6-v2/onnx/{file}.onnx")
    assert judge_model(path, dict.fromkeys(names, np.ones((1, 32), np.int64)), 64).rows == rows


def test_resnet18_is_independent(hub, tmp_path):
    sample = {"data": floats(1, 3, 224, 224)}
    assert judge_model(resnet_file(hub, tmp_path, 18), sample, 64).rows == Rows.INDEPENDENT


@pytest.mark.parametrize(
    ("body", "length"),
    [
        ("s = Shape(x) t = Transpose(x) y = Reshape(t, s)", 1),
        ("m = ReduceMean<axes=[0]>(x) y = Sub(x, m)", 0),
    ],
)
def test_a_length_of_one_or_none_hides_nothing(model, body, length):
    path, spec = model(f"g (float[N,T] x) => (y) {{ {body} }}"), TensorSpec("x", "f", ("N", "T"))
    assert judge_model(path, {"x": floats(1, length)}, 16, [spec]).rows != Rows.INDEPENDENT
