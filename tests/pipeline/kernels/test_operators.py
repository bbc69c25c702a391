"""Every operator against ONNX Runtime, on each GPU back end."""

import re
from contextlib import closing
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from stageline.pipeline import ConfigError
from stageline.pipeline.kernels.lowering import Lowering
from stageline.pipeline.kernels.operators import OPERATORS
from stageline.pipeline.kernels.source import CUDA_PRELUDE
from tests.backends import GPU_KINDS, Loaded
from tests.models import assert_same, floats, reference


class Case(NamedTuple):
    body: str
    opset: int
    feeds: dict
    weights: dict

    def write(self, model):
        def declare(name, array):
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            dtype = onnx.TensorProto.DataType.Name(code).lower()
            return f"{dtype}[] {name}"

        inputs = ", ".join(declare(*feed) for feed in self.feeds.items())
        outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d?\b", self.body)))
        text = f"case ({inputs}) => ({outputs}) {{ {self.body} }}"
        return model(text, opset=self.opset, **self.weights)


def case(body, opset=17, **values):
    """A tuple is the shape of a random input, an array is an input, and the rest are weights."""
    feeds, weights = {}, {}
    for seed, (name, value) in enumerate(values.items()):
        if isinstance(value, tuple | np.ndarray):
            feeds[name] = floats(*value, seed=seed) if isinstance(value, tuple) else value
        else:
            weights[name] = np.array(value, np.float32 if isinstance(value, float) else None)
    return Case(body if " = " in body else f"y = {body}", opset, feeds, weights)


ODD = np.array([np.nan, np.inf, -np.inf, -0.0, -2.5, 3.5], np.float32)
POSITIVE = np.abs(floats(5, 7)) + 0.1
INTEGERS = np.arange(-6, 6).reshape(3, 4)
MASK = INTEGERS % 3 == 0

CASES = [
    *(case(f"{op}(x)", x=ODD) for op in ["Abs", "Neg", "Relu", "Ceil", "Floor", "Erf"]),
    *(case(f"{op}(x)", x=POSITIVE) for op in ["Exp", "Log", "Reciprocal", "Sqrt"]),
    *(case(f"{op}(x)", x=floats(300) * 40) for op in ["Sigmoid", "Tanh", "LeakyRelu"]),
    case("Gelu(x)", 20, x=(300,)),
    case('Gelu<approximate="tanh">(x)', 20, x=(300,)),
    *(case(f"{op}(a, b)", a=(2, 3, 4), b=(3, 1)) for op in ["Add", "Sub", "Mul", "Div"]),
    case("Add(a, b)", a=(), b=()),
    case("Add(a, b)", a=(0, 4), b=(4,)),
    case("Mul(a, b)", a=INTEGERS << 40, b=3),
    case("Sum(a, b, c)", a=(5,), b=(5,), c=()),
    *(case(f"{op}(a, b)", a=ODD, b=(6,)) for op in ["Max", "Min"]),
    case("Pow(x, e)", x=(9,), e=2.0),
    case("Pow(x, e)", x=(9,), e=3.0),
    case("Pow(x, e)", x=POSITIVE, e=(5, 7)),
    case("Clip(x, low, high)", x=(40,), low=-0.5, high=0.25),
    case('Clip(x, "", high)', x=(40,), high=()),
    case("Clip<min=0.0, max=0.5>(x)", 10, x=(40,)),
    *(
        case(f"{op}(a, b)", a=INTEGERS, b=1)
        for op in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    ),
    case("n = Not(a) y1 = And(n, b) y2 = Or(a, b)", a=MASK, b=INTEGERS > 0),
    case("Where(c, a, b)", c=MASK, a=(3, 4), b=-1.0),
    case("y1 = Cast<to=1>(x) y2 = Cast<to=9>(x) y3 = Cast<to=7>(x) y4 = Cast<to=3>(x)", x=INTEGERS),
    case("y1 = Cast<to=6>(x) y2 = Cast<to=9>(x)", x=floats(20) * 3),
    case("Cast<to=1>(x)", x=np.array([0, 200, 255], np.uint8)),
    case(
        "BatchNormalization(x, s, b, m, v)", x=(2, 7, 3, 3), s=(7,), b=(7,), m=(7,), v=POSITIVE[0]
    ),
    case("Identity(x)", x=(3,)),
    case("Reshape(x, s)", x=(2, 3, 4), s=[0, -1, 2]),
    case("Reshape(x, s)", x=(0, 3, 4), s=[-1, 12]),
    case("Reshape(x, s)", x=(2, 3, 4), s=np.array([6, 4])),
    case("t = Transpose<perm=[1,0,2]>(x) y1 = Flatten<axis=-1>(t) y2 = Transpose(t)", x=(2, 3, 4)),
    case("y1 = Squeeze(x) y2 = Squeeze(x, a) y3 = Unsqueeze(x, u)", x=(1, 3, 1), a=[-1], u=[4, 0]),
    case("y1 = Squeeze<axes=[0]>(x) y2 = Unsqueeze<axes=[1]>(x)", 11, x=(1, 3, 1)),
    case("Expand(x, s)", x=(3, 1), s=[2, 1, 4]),
    case("Slice(x, b, e, a, s)", x=(7, 9), b=[1, -1], e=[99, -99], a=[0, -1], s=[2, -3]),
    case("Slice(x, b, e, a, s)", x=(7,), b=[-99], e=[-99], a=[0], s=[-1]),
    case("Slice(x, b, e)", x=(7, 9), b=[5], e=[2]),
    case("Slice<starts=[2], ends=[-1], axes=[1]>(x)", 9, x=(4, 9)),
    case("y1, y2 = Split<axis=1>(x, s)", x=(2, 5), s=[1, 4]),
    case("y1, y2, y3 = Split<num_outputs=3>(x)", 18, x=(7, 2)),
    case("Concat<axis=-1>(a, b, c)", a=(2, 3), b=(2, 0), c=(2, 5)),
    case("Gather(x, i)", x=(6, 5), i=INTEGERS),
    case("Gather<axis=1>(x, i)", x=(2, 6, 3), i=np.array(-2, np.int32)),
    *(case(f"{op}<axes=[-1]>(x)", x=(3, 70)) for op in ["ReduceMean", "ReduceMax", "ReduceMin"]),
    case("ReduceSum<keepdims=0>(x, a)", x=(3, 4, 5), a=[0, 2]),
    case("y1 = ReduceSum(x) y2 = ReduceSum<noop_with_empty_axes=1>(x)", x=POSITIVE),
    case("ReduceSum(x, a)", x=(3, 0), a=[1]),
    case("y1 = GlobalAveragePool(x) y2 = GlobalMaxPool(x)", x=(2, 3, 7, 7)),
    case("Softmax<axis=1>(x)", x=floats(2, 50, 3) * 100),
    case("Softmax<axis=1>(x)", 11, x=(2, 5, 3)),
    case("LayerNormalization(x, s, b)", x=(2, 3, 50), s=(50,), b=(50,)),
    case("LayerNormalization<axis=1, epsilon=0.1>(x, s)", x=(2, 3, 5), s=(3, 5)),
    case("MatMul(a, b)", a=(2, 65, 33), b=(33, 130)),
    case("t = Transpose<perm=[0,2,3,1]>(b) y = MatMul(a, t)", a=(2, 3, 5, 8), b=(2, 7, 3, 8)),
    case("MatMul(a, b)", a=(2, 1, 3, 4, 5), b=(3, 1, 5, 2)),
    case("y1 = MatMul(v, m) y2 = MatMul(m, v) y3 = MatMul(v, v)", v=(5,), m=(2, 5, 5)),
    case("MatMul(a, b)", a=(3, 0), b=(0, 2)),
    case("Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c)", a=(4, 3), b=(5, 4), c=(5,)),
    case("Gemm<alpha=3.0>(a, b)", a=(3, 4), b=(4, 5)),
    case(
        "Conv<pads=[3,3,3,3], strides=[2,2]>(x, w, b)", x=(2, 3, 20, 23), w=(70, 3, 7, 7), b=(70,)
    ),
    case("Conv<group=2, dilations=[2,1], pads=[0,1,2,0]>(x, w)", x=(2, 4, 9, 8), w=(6, 2, 3, 2)),
    case('Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', x=(1, 2, 10), w=(3, 2, 3)),
    case('Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', x=(1, 2, 6, 7), w=(3, 2, 3, 3)),
    case("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", x=(2, 3, 9, 8)),
    case("MaxPool<kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1>(x)", x=(1, 2, 10)),
    case("MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)", x=(1, 1, 5)),
    case("MaxPool<kernel_shape=[3], strides=[3], ceil_mode=1>(x)", x=(1, 1, 2)),
    case("Clip(x)", x=ODD[1:]),
    case("AveragePool<kernel_shape=[3,2], pads=[1,1,1,0]>(x)", x=(1, 2, 5, 5)),
    case("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", x=(1, 2, 5, 5)),
    case(
        "s = Shape<start=1>(x) n = Size(x) z = ConstantOfShape(s) y1 = Add(x, z) y2 = Neg(n)",
        x=(2, 3),
    ),
]


def name_of(each):
    return re.sub(r"\W+", "-", each.body)[:50]


@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize("each", CASES, ids=name_of)
def test_operator_agrees_with_onnx_runtime_when_captured_and_replayed(kind, each, model):
    path = each.write(model)
    with closing(Loaded(kind, path)) as stage:
        for _ in range(2):
            assert_same(stage(each.feeds), reference(path, each.feeds))
    assert stage.modes == ["capture", "replay"]


def test_every_operator_has_a_case():
    assert {op for each in CASES for op in re.findall(r"= (\w+)", each.body)} >= set(OPERATORS)


def test_nvrtc_compiles_every_kernel(model):
    from cupy.cuda import nvrtc

    sources = set()
    for each in CASES:
        program = Lowering(str(each.write(model))).lower(list(each.feeds.values()))
        sources.update(launch.source for launch in program.launches)
    assert len(sources) > 40
    for source in sources:
        program = nvrtc.createProgram(CUDA_PRELUDE + source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, ["--gpu-architecture=sm_90", "--std=c++17", "-ftz=true"])
        except nvrtc.NVRTCError:
            pytest.fail(f"{nvrtc.getProgramLog(program)}\n{source}")
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize(
    "each",
    [
        case("Add(a, b)", a=(3,), b=(4,)),
        case("MatMul(a, b)", a=(3, 4), b=(5, 2)),
        case("Gemm(a, b, c)", a=(3, 4), b=(4, 2), c=(5, 3, 2)),
        case("Reshape(x, s)", x=(7,), s=[2, -1]),
        case("Concat<axis=0>(a, b)", a=(2, 3), b=(2, 4)),
        case("Conv(x, w)", x=(1, 2, 5, 5), w=(1, 3, 3, 3)),
        case("Conv(x, w)", x=(1, 3, 2, 2), w=(1, 3, 3, 3)),
        case("Conv(x, w, b)", x=(1, 3, 4, 4), w=(2, 3, 3, 3), b=(3,)),
        case("y1, y2 = Split(x, s)", x=(5,), s=[4, 4]),
        case("Softmax<axis=3>(x)", x=(2, 2)),
        case("Squeeze(x, a)", x=(2, 2), a=[0]),
        case("BatchNormalization(x, s, s, s, s)", x=(1, 4, 2), s=(3,)),
    ],
    ids=name_of,
)
def test_shapes_that_make_no_sense_fail_before_any_launch(each, model):
    with pytest.raises(ValueError, match=r"node 'y1?': ") as failure:
        Lowering(str(each.write(model))).lower(list(each.feeds.values()))
    assert not isinstance(failure.value, ConfigError)


@pytest.mark.parametrize(
    ("each", "cause"),
    [
        (case("NonZero(x)", x=(3,)), "NonZero node 'y'.*do not have this operator"),
        (case("RandomNormalLike(x)", x=(3,)), "do not have this operator"),
        (case("Tile(x, r)", x=(3,), r=[2]), "only for weights and shapes"),
        (case("Add(x, x)", x=np.ones(2)), "no float64"),
        (case("Cast<to=10>(x)", x=(2,)), "no float16"),
        (case("Div(x, x)", x=INTEGERS), "for float32, not for int64"),
        (case("y1, y2 = MaxPool<kernel_shape=[2]>(x)", x=(1, 1, 4)), "extra output 'y2'"),
        (case("Conv(x, x)", x=(1, 1, 2, 2, 2)), "not in 3"),
        (case("s = Cast<to=7>(x) y = Expand(x, s)", x=(1,)), "depends on the values of 'x'"),
    ],
    ids=lambda each: name_of(each) if isinstance(each, Case) else "",
)
def test_what_a_gpu_cannot_run_is_refused_with_the_remedy(each, cause, model):
    with pytest.raises(ConfigError, match=f"{cause}.*put the stage on cpu"):
        Lowering(str(each.write(model))).lower(list(each.feeds.values()))
