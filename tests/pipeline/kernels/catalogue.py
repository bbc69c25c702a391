"""Cases that ONNX's node tests lack: odd values and shapes, older opsets, and nodes that fuse."""

import numpy as np

from tests.pipeline.kernels.cases import Weight, case, weight
from tests.pipeline.kernels.decoding import DECODING
from tests.pipeline.kernels.layers import (
    ENCODERS,
    QUANTIZED,
    RECURRENT,
    embedding,
    recurrent,
    self_attention,
)
from tests.support.models import floats

ODD = np.array([np.nan, np.inf, -np.inf, -0.0, -2.5, 3.5], np.float32)
POSITIVE = np.abs(floats(5, 7)) + 0.1
INTEGERS = np.arange(-6, 6).reshape(3, 4)
MASK = INTEGERS % 3 == 0


def extremes(dtype):
    """Rows that overflow in each direction, or only on the way. All are exact in float64."""
    big = np.iinfo(dtype).max // 2 + 1
    rows = [[1, 1, 1, 1], [-1, -1, -1, 0], [1, 1, -1, -1], [1, 1, 1, -1], [-2, 0, 0, 0]]
    return np.array([*np.multiply(rows, big), [-7, 1, 1, -2]], dtype)


SINGLE = [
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
    *(
        case("a = Cast<to=7>(x) y1 = Abs(a) y2 = Sign(a)", x=INTEGERS.astype(dtype))
        for dtype in [np.int8, np.int32, np.uint32]
    ),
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
    case("y1, y2 = SimplifiedLayerNormalization<axis=1>(x, s)", x=(2, 3, 5), s=(3, 5)),
    *(
        case(f"y1, y2, y3, y4 = com.microsoft.Skip{node}", x=x, z=x[1] / 2, s=(9,), b=x[0, 0])
        for x in [floats(2, 3, 9) * 1e-5]  # where the default epsilon shows
        for node in [
            "LayerNormalization(x, z, s)",
            "LayerNormalization<epsilon=1e-9>(x, x, s, s, b)",
            "SimplifiedLayerNormalization(x, z, s, b)",
        ]
    ),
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
    *(case(f"{op}(x)", x=np.float32([1e-6, -3e-4, 1e-3])) for op in ["Erf", "Tanh"]),
    *(case(f"{op}(x)", x=floats(500) * 2) for op in ["Erf", "Tanh"]),
    *(case(f"{op}(x)", x=ODD) for op in ["Tanh", "Sigmoid", "Softplus"]),
    case("y1 = Div(a, b) y2 = Mod(a, b) y3 = Mod<fmod=1>(a, b)", a=INTEGERS, b=INTEGERS | 1),
    case("h = Cast<to=10>(x) y = Cast<to=1>(h)", x=(9,)),
    case("y1 = QuantizeLinear(x, s) y2 = DequantizeLinear(y1, s)", x=(40,), s=0.004),
    case(
        "y1 = QuantizeLinear(x, s, z) y2 = DequantizeLinear(y1, s, z)",
        x=(2, 3, 5),
        s=[0.01, 0.02, 0.05],
        z=np.int8([-3, 0, 100]),
    ),
    case("Softmax(x)", x=np.float32([[-np.inf, 1, 2], [0, 0, 0]])),
    case("Softmax(x)", x=(4, 1)),
    case("ArgMax<axis=1, keepdims=0>(x)", x=(3, 200, 2)),
    case("CumSum<exclusive=1, reverse=1>(x, a)", x=np.arange(74).reshape(2, 37), a=1),
    case("Pad(x, p, v)", x=(3, 5), p=[-1, 2, 1, -2], v=()),
    case('Pad<pads=[0,2,1,3], mode="reflect">(x)', 10, x=(3, 5)),
    case("Pad(x, p, v)", x=(0, 2), p=[1, 0, 1, 1], v=1.5),
    case("Tile(x, r)", x=(2, 1, 3), r=[2, 3, 1]),
    case("Gather<axis=1>(x, i)", x=(2, 6, 3), i=-1),
    case("GatherElements<axis=1>(x, i)", x=(4, 6, 3), i=INTEGERS[:2, :, None]),
    case("GatherND<batch_dims=1>(x, i)", x=(3, 6, 6, 2), i=INTEGERS.reshape(3, 2, 2)),
    *(
        case(f"y1, y2 = TopK<{settings}>(x, k)", x=x, k=[k])
        for settings, x, k in [
            ("axis=1", floats(2, 37, 3).round(), 5),
            ("largest=0", floats(2, 21).round(), 21),
            ("largest=1", np.tile(ODD, 2), 9),
            ("largest=0", ODD, 6),
            ("axis=0", (INTEGERS % 5 << 60) + INTEGERS % 2, 2),
            ("axis=0", (1, 2), 1),
            ("axis=0", (3, 2), 0),
            ("axis=1", (0, 2), 1),
        ]
    ),
    case("y1, y2 = TopK<k=2>(x)", 9, x=(2, 3)),
    *(
        case(f'ScatterND<reduction="{how}">(x, i, u)', 18, x=(6, 3), i=i, u=(3, 7, 3))
        for repeats in [np.arange(21).reshape(3, 7, 1) ** 2 % 11 - 6]
        for how, i in [
            *((how, repeats) for how in ["none", "add", "mul", "max", "min"]),
            ("add", Weight(repeats)),
        ]
    ),
    *(
        case("ScatterND(x, i, u)", x=MASK, i=kind([[2, -1], [0, 0]]), u=np.array([True, False]))
        for kind in [np.array, list]
    ),
    case('ScatterND<reduction="mul">(x, i, u)', x=np.int32([2**30]), i=[[0]], u=np.int32([6])),
    case("ScatterND(x, i, u)", x=(3, 2), i=np.zeros((0, 1), int), u=(0, 2)),
    case("Conv<group=6, pads=[1,1,1,1]>(x, w, b)", x=(2, 6, 5, 4), w=weight(6, 1, 3, 3), b=(6,)),
    case("Conv<group=3, strides=[2,2]>(x, w)", x=(1, 3, 7, 7), w=weight(6, 1, 3, 3)),
    case("Conv<group=2>(x, w)", x=(2, 4, 3, 3), w=weight(38, 2, 1, 1)),
    case("Conv<pads=[1,0,1,0,1,1]>(x, w)", x=(1, 2, 3, 4, 3), w=weight(3, 2, 2, 3, 2)),
    case('Conv<auto_pad="SAME_UPPER", strides=[4]>(x, w)', x=(1, 2, 12), w=weight(3, 2, 1)),
    case("ConvTranspose<strides=[2], group=4>(x, w)", x=(2, 4, 5), w=weight(4, 1, 3)),
    case(
        "ConvTranspose<strides=[2,3], pads=[1,0,0,1], group=2, output_padding=[1,0]>(x, w, b)",
        x=(2, 4, 3, 4),
        w=weight(4, 3, 3, 2),
        b=weight(6),
    ),
    *(
        case(
            f"""Resize<nearest_mode="{rounding}", coordinate_transformation_mode="{transform}">
            (x, "", "", s)""",
            19,
            x=(length,),
            s=[size],
        )
        for rounding, transform, length, size in [
            ("round_prefer_floor", "half_pixel", 14, 19),
            ("round_prefer_ceil", "asymmetric", 7, 2),
            ("floor", "half_pixel_symmetric", 3, 11),
            ("ceil", "half_pixel_symmetric", 11, 29),
        ]
    ),
    *(
        case(f'Conv<auto_pad="SAME_{end}", strides=[4,5]>(x, w)', x=(1, 2, 8, 10), w=(3, 2, *taps))
        for end in ["UPPER", "LOWER"]
        for taps in [(2, 1), (1, 2)]
    ),
    case('Conv<auto_pad="", pads=[1,1]>(x, w)', x=(1, 2, 5), w=(3, 2, 3)),
    case("Conv(x, w)", x=(1, 2, 3, 2, 3, 3), w=weight(2, 2, 2, 1, 2, 2)),
    case("MaxPool<kernel_shape=[3,3], strides=[2,2]>(x)", x=(1, 2, 2, 2)),
    case("MaxPool<kernel_shape=[3,3]>(x)", x=(1, 2, 2, 4)),
    case("AveragePool<kernel_shape=[7,7], strides=[7,7]>(x)", x=(1, 2, 5, 5)),
    *(
        case("AveragePool<kernel_shape=[3], strides=[2], count_include_pad=1>(x)", v, x=(1, 2, 2))
        for v in [17, 19]
    ),
    case("MaxPool<kernel_shape=[2], dilations=[2]>(x)", x=np.full((1, 1, 3), -np.inf, np.float32)),
    case("MaxPool<kernel_shape=[2], dilations=[3], pads=[1,1]>(x)", x=(1, 1, 2)),
    *(
        case(f"Reduce{kind}(x, a)", 18, x=extremes(dtype), a=[1])
        for kind in ["Sum", "Mean", "L1", "Prod", "SumSquare"]
        for dtype in [np.int32, np.int64]
    ),
    case("ReduceMean(x)", x=np.full(1000, 3_000_000, np.int32)),
    *(
        case(
            f"a = {node} y1 = Cast<to=7>(a) y2 = Mod(a, seven)",
            x=np.int32([50_000, 2**31 - 1, -(2**31), -50_000]),
            seven=np.int32(7),
            **more,
        )
        for node, more in [
            *((f"{op}(x, x)", {}) for op in ["Add", "Mul", "PRelu"]),
            *((f"{op}(x)", {}) for op in ["Neg", "Abs"]),
            ("Sub(x, seven)", {}),
            ("Pow(x, k)", {"k": np.int32(3)}),
            ("CumSum(x, k)", {"k": 0}),
        ]
    ),
    case("a = Mul(x, x) b = Mul(z, z) y = Sub(a, b)", x=floats(40), z=floats(40)),
    case("a = Mul(x, k) y = Softmax(a)", x=(4, 40), k=1e12),
    case("y1 = Clip(x, nan, k) y2 = Clip(x, k, nan)", x=ODD, nan=np.nan, k=1.5),
    *(case("y1, y2 = Dropout(x)", opset, x=(3,)) for opset in [9, 10, 17]),
    case("y1 = Concat<axis=1>(a, b) y2 = Concat<axis=1>(b, a)", a=(2, 3), b=(0, 0)),
    case("y1 = ArgMax<axis=1>(x) y2 = ArgMin<axis=1, keepdims=0>(x)", x=(0, 0)),
    case(
        "c = Conv(x, w) y = BatchNormalization<epsilon=1e-9>(c, s, s, m, v)",
        x=np.full((1, 1, 2, 2), 2**-10, np.float16),
        w=Weight(np.full((2, 1, 1, 1), 4, np.float16)),
        s=Weight(np.float16([1, 1])),
        m=Weight(np.float16([0, 0])),
        v=Weight(np.float16([0, 4])),
    )._replace(  # as ONNX Runtime gives unless it optimizes, when it folds in float16
        expected=[np.float16([124.5, 1 + 2**-9]).repeat(4).reshape(1, 2, 2, 2)]
    ),
    # Where the manual says that ONNX Runtime differs.
    case("y1 = ArgMax(x) y2 = ReduceMax(x)", x=np.float32([1, np.nan, 3]))._replace(
        expected=[np.array([1]), np.float32([np.nan])]
    ),
    case("MaxPool<kernel_shape=[2]>(x)", x=np.float32([[[-np.inf] * 2]]))._replace(
        expected=[np.float32([[[-np.inf]]])]
    ),
    case("ReduceSum(x)", x=np.array([2**60, 1]))._replace(expected=[np.array([2**60 + 1])]),
]


def attention(between, length=21, softmax="p = Softmax(s)", **more):
    """Three heads of 10, with queries, keys and values as projections leave them."""
    return case(
        f"""qt = Transpose<perm=[0,2,1,3]>(q)  kt = Transpose<perm=[0,2,3,1]>(k)
        vt = Transpose<perm=[0,2,1,3]>(v)  raw = MatMul(qt, kt)  {between}  {softmax}
        mixed = MatMul(p, vt)  back = Transpose<perm=[0,2,1,3]>(mixed)  y = Reshape(back, flat)""",
        q=(2, 19, 3, 10),
        k=(2, length, 3, 10),
        v=(2, length, 3, 7),
        flat=[0, 0, -1],
        **more,
    )


NORM = {"s": weight(8), "b": weight(8), "m": weight(8), "v": [0.5] * 8}

# Each with the number of kernels that it takes.
FUSED = [
    (1, case("a = Add(x, w) b = Relu(a) c = Mul(b, x) y = Tanh(c)", x=(5, 7), w=(7,))),
    (1, case("y1 = Neg(x) y2 = Exp(y1) y3 = Greater(y2, x)", x=(5, 7))),
    (
        1,
        case(
            """p = MatMul(x, w)  h = Add(p, b)  d = Div(h, root)  e = Erf(d)  f = Add(e, one)
            g = Mul(h, f)  a = Mul(g, half)  y = Add(a, r)""",
            x=(2, 9, 20),
            w=weight(20, 37),
            b=weight(37),
            r=(2, 9, 37),
            root=1.4142,
            one=1.0,
            half=0.5,
        ),
    ),
    (
        1,
        case(
            """r = Add(x, z)  m = ReduceMean<axes=[-1]>(r)  c = Sub(r, m)  q = Pow(c, two)
            v = ReduceMean<axes=[-1]>(q)  e = Add(v, tiny)  y2 = Sqrt(e)  n = Div(c, y2)
            g = Mul(n, w)  y1 = Add(g, w)""",
            x=(2, 3, 70),
            z=(3, 70),
            w=weight(70),
            two=2.0,
            tiny=1e-5,
        ),
    ),
    (1, case("n = LayerNormalization(x, w, w) y = Gelu(n)", 20, x=(3, 70), w=weight(70))),
    (
        1,
        case(
            'y1, "", "", y2 = com.microsoft.SkipSimplifiedLayerNormalization(x, z, w)',
            x=(2, 3, 70),
            z=(2, 3, 70),
            w=weight(70),
        ),
    ),
    (2, self_attention(", unidirectional=1", "x, w, b")),
    (1, case("s = Mul(x, x) y = Softmax(s)", x=(3, 70))),
    (
        2,  # the first puts the channels innermost
        case(
            """c = Conv<pads=[1,1,1,1]>(x, w)  n = BatchNormalization(c, s, b, m, v)
            a = Add(n, x)  y = Relu(a)""",
            **{"x": (2, 8, 5, 6), "w": weight(8, 8, 3, 3), **NORM},
        ),
    ),
    (
        2,
        case(
            "y1 = Conv(x, w, b) y2 = BatchNormalization(y1, s, b, m, v)",
            **{"x": (1, 3, 5, 6), "w": weight(8, 3, 3, 3), **NORM},
        ),
    ),
    (2, case("p = MatMul(x, w) q = MatMul(x, w) y = Concat<axis=1>(p, q)", x=(5, 4), w=(4, 6))),
    (2, case("a = Neg(x) t = Transpose(a) y = Add(a, t)", x=(6, 6))),
    (1, attention("d = Div(raw, n)  s = Add(d, mask)", n=3.0, mask=(2, 1, 1, 21))),
    (
        1,
        attention(  # the first block of keys is all masked
            "s = Where(keep, raw, low)",
            length=150,
            keep=np.arange(150) > np.arange(70, 89)[:, None],
            low=-np.inf,
        ),
    ),
    (
        1,
        attention(  # the last queries see no key
            "s = Where(keep, raw, low)",
            softmax="a = Softmax(s)  bad = IsNaN(a)  p = Where(bad, zero, a)",
            keep=np.arange(21) > np.arange(5, 24)[:, None],
            low=-np.inf,
            zero=0.0,
        ),
    ),
    (2, attention("late = Cast<to=1>(m)  s = Add(raw, late)", m=np.arange(21) % 3)),
    (3, attention("s = Neg(raw)  y2 = Identity(raw)")),
]

CASES = [*SINGLE, *QUANTIZED, *RECURRENT, *ENCODERS, *DECODING, *(each for _, each in FUSED)]

FAR = np.array([[0, 2**33], [-4, 1]])
BAD_INDICES = [
    *(case(f"{op}(x, i)", x=(3, 2), i=FAR) for op in ["Gather", "GatherElements", "GatherND"]),
    *(case("ScatterND(x, i, u)", x=(3, 2), i=i, u=(2,)) for i in [FAR, Weight(FAR)]),
    embedding(i=np.int32([[0, 7, 2**30], [1, 1, 5]])),
    embedding(s=np.int32([[0, 0, 0], [0, -1, 0]])),
    recurrent("GRU", 'direction="reverse"', lengths=(3, 4, 1, 2)),
    self_attention(m=np.int32([2, -1])),
]
