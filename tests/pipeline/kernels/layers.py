"""The catalogue's cases of whole layers: quantized, recurrent, and fused by ONNX Runtime."""

import numpy as np

from tests.pipeline.kernels.cases import Weight, case, weight
from tests.support.models import floats


def unsigned(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def signed(*shape):
    return unsigned(*shape).view(np.int8)


def exactly(a, b, za, zb):
    """NumPy gives the answer. On a CPU with AVX2 and no VNNI, ONNX Runtime saturates."""
    right = (a.astype(int) - za) @ (b.astype(int) - zb)
    each = case("MatMulInteger(a, b, za, zb)", a=a, b=Weight(b), za=np.array(za), zb=zb)
    return each._replace(expected=[right.astype(np.int32)])


# Odd sums that are far past 2^24, where float32 has only even numbers.
LONG_SUMS = exactly(
    np.uint8([[255] * 601, [0, 254] * 300 + [1]]),
    np.int8([[127, -128, 3]] * 601),
    np.uint8(0),
    np.int8([-128, 127, 0]),
)
SCALES = {"sx": 0.02, "zx": np.uint8(120), "sy": 0.4, "zy": np.uint8(130)}

QUANTIZED = [
    *(
        case("y1, y2, y3 = DynamicQuantizeLinear(x)", x=x)
        for x in [floats(2, 3, 70), floats(9) - 9, np.zeros(3, np.float32), (), (0, 2)]
    ),
    LONG_SUMS,
    case("MatMulInteger(a, b)", a=unsigned(2, 1, 3, 5), b=unsigned(3, 5, 4)),
    case("y1 = MatMulInteger(v, m) y2 = MatMulInteger(m, v)", v=signed(5), m=signed(2, 5, 5)),
    case(
        "MatMulInteger(a, b, za, zb)",
        a=unsigned(2, 3, 5),
        b=Weight(unsigned(2, 5, 4)),
        za=np.uint8(7),
        zb=Weight(unsigned(2, 1, 4)),
    ),
    case(
        """q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z, zw)  f = Cast<to=1>(p)
        both = Mul(s, sw)  y = Mul(f, both)""",
        x=(2, 3, 20),
        w=Weight(unsigned(20, 5)),
        zw=Weight(unsigned(5)),
        sw=weight(5),
    ),
    case(
        "QLinearMatMul(x, sx, zx, w, sw, zw, sy, zy)",
        x=unsigned(2, 3, 20),
        w=Weight(unsigned(20, 3)),
        sw=[0.01, 0.02, 0.9],
        zw=Weight(unsigned(3)),
        **SCALES,
    ),
    *(
        case(
            f"ConvInteger<{settings}>(x, w, zx, zw)",
            x=unsigned(*image),
            w=Weight(unsigned(*weights)),
            zx=np.array(3, np.uint8),
            zw=np.uint8(250),
        )
        for settings, image, weights in [
            ("pads=[1,0,1,2], strides=[2,1], group=2", (2, 4, 4, 3), (6, 2, 3, 2)),
            ("group=1", (1, 70, 3, 3), (2, 70, 3, 3)),
            ("group=2", (2, 4, 3), (6, 2, 1)),
            ("group=3, pads=[1,1], dilations=[2]", (1, 3, 6), (3, 1, 3)),
            ("group=2", (1, 2, 602), (2, 1, 601)),
            ('auto_pad="SAME_UPPER", strides=[4,5]', (1, 2, 8, 10), (3, 2, 2, 1)),
        ]
    ),
    *(
        case(
            f"QLinearConv<{settings}>(x, sx, zx, w, sw, zw, sy, zy, b)",
            x=unsigned(2, 3, 8, 5),
            w=Weight(unsigned(3, channels, 2, 3)),
            sw=[0.01, 0.02, 0.9],
            zw=Weight(np.uint8([128] * 3)),
            b=Weight(np.int32([-5000, 0, 70000])),
            **SCALES,
        )
        for settings, channels in [
            ("pads=[1,1,1,1]", 3),
            ("group=3", 1),
            ('auto_pad="SAME_LOWER", strides=[4,5]', 3),
        ]
    ),
]


def recurrent(op, settings, inputs="x, w, r, b, n, h", lengths=(3, 0, 1, 2)):
    ways, rows = 1 + ("bidirectional" in settings), 5 * (4 if op == "LSTM" else 3)
    values = {
        "x": (3, 4, 6),
        "w": weight(ways, rows, 6),
        "r": weight(ways, rows, 5),
        "b": weight(ways, 2 * rows),
        "n": np.int32(lengths),
        "h": (ways, 4, 5),
        "c": (ways, 4, 5),
        "p": weight(ways, 15),
    }
    used = {name: value for name, value in values.items() if name in inputs.split(", ")}
    outputs = "y1, y2, y3" if op == "LSTM" else "y1, y2"
    return case(f"{outputs} = {op}<hidden_size=5, {settings}>({inputs})", **used)


RECURRENT = [
    recurrent("LSTM", 'direction="bidirectional"', "x, w, r, b, n, h, c, p"),
    recurrent("LSTM", 'direction="reverse", activations=["Sigmoid", "Tanh", "Tanh"]', "x, w, r"),
    recurrent("GRU", 'direction="bidirectional", linear_before_reset=1'),
    recurrent("GRU", 'direction="forward"', 'x, w, r, b, "", h'),
]


def self_attention(settings="", inputs="x, w, b, m", columns=18, **more):
    return case(
        f"com.microsoft.Attention<num_heads=2{settings}>({inputs})",
        x=(2, 5, 4),
        w=weight(4, columns),
        b=weight(columns),
        **more,
    )


def embedding(inputs="i, s, w, p, t, g, g, m", **changes):
    values = {
        "i": np.int32([[0, 6, 2], [1, 1, 5]]),
        "s": np.int32([[0, 1, 1], [0, 0, 1]]),
        "w": weight(7, 9),
        "p": weight(4, 9),
        "t": weight(2, 9),
        "g": weight(9),
        "m": np.int32([[1, 1, 0], [2, 0, 1]]),
        **changes,
    }
    used = {name: value for name, value in values.items() if name in inputs.split(", ")}
    return case(f"y1, y2, y3 = com.microsoft.EmbedLayerNormalization({inputs})", **used)


KEYS = np.int32([[1, 0, 2, -1, 1], [0, 1, 1, 1, 0]])

ENCODERS = [
    *(case(f"com.microsoft.{op}(x)", x=floats(40) * 3) for op in ["Gelu", "FastGelu", "QuickGelu"]),
    *(case(f"com.microsoft.{op}(x, b)", x=(3, 9), b=(9,)) for op in ["BiasGelu", "FastGelu"]),
    case("com.microsoft.QuickGelu<alpha=1.0>(x)", x=(9,)),
    embedding(),
    embedding('i, "", w, p, "", g, g, "", at', at=np.int32([[3, 0, 0]])),
    self_attention(inputs="x, w, b"),
    *(
        self_attention(m=np.int32(mask))
        for mask in [[2, 9], [4, 3, 1, -1], KEYS, [[1], [1]], [np.eye(5), np.tri(5)]]
    ),
    self_attention(", unidirectional=1, mask_filter_value=-2.0, scale=0.9", m=KEYS),
    self_attention(", qkv_hidden_sizes=[4,4,10]", 'x, w, b, m, "", z', m=KEYS, z=(1, 2, 5, 5)),
]
