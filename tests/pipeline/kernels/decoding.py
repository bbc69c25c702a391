"""The catalogue's cases of what decoders are made of: attention, rotations and packed weights."""

import numpy as np
from onnx import TensorProto, helper

from tests.pipeline.kernels.cases import Weight, case, weight
from tests.support.models import floats

INT4, UINT4, INT8 = map(
    helper.tensor_dtype_to_np_dtype, [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8]
)


def codes(*shape, dtype=np.uint8):
    low, high = {INT4: (-8, 8), UINT4: (0, 16), INT8: (-128, 128)}.get(dtype, (0, 256))
    return Weight(np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype))


def packed(rows, depth=64, columns=19, bits=4, block=32, zeros=None, more="", **values):
    """A product that ONNX Runtime computes in float32 too."""
    blocks = -(-depth // block)
    values |= {"a": (*rows, depth), "b": codes(columns, blocks, block * bits // 8)}
    values["s"] = weight(columns, blocks)
    if zeros:
        is_packed = zeros == "packed"
        values["z"] = codes(columns, -(-blocks * bits // 8)) if is_packed else values["s"]
    form = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
    inputs = f"a, b, s{', z' * bool(zeros)}{more}"
    return case(f"com.microsoft.MatMulNBits<{form}>({inputs})", **values)


def lookup(table, zeros=None, bits=4, indices=((3, -1, 18), (0, 16, -19))):
    values = {"t": table, "i": np.array(indices), "s": weight(19, 3), "z": zeros or 0}
    inputs = "t, i, s" + ", z" * bool(zeros)
    return case(
        f"com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>({inputs})", **values
    )


def dequantized(dtype, reader="MatMul(x, d)", zeros=False, depth=40, columns=19):
    blocks = -(-depth // 16)
    values = {
        "x": (2, depth),
        "w": codes(depth, columns, dtype=dtype),
        "s": weight(blocks, columns),
    }
    values |= {"z": codes(blocks, columns, dtype=dtype)} if zeros else {}
    node = f"d = DequantizeLinear<axis=0, block_size=16>(w, s{', z' * zeros})"
    each = case(f"{node} y = {reader}", 21, **values)
    # ONNX Runtime would round x to 8 bits.
    scales = values["s"].array.repeat(16, 0)[:depth]
    zero = values["z"].array.astype(np.float32).repeat(16, 0)[:depth] if zeros else 0
    right = each.feeds["x"] @ ((values["w"].array.astype(np.float32) - zero) * scales)
    return each._replace(expected=[right])


def grouped(lengths, count=1, held=7, total=None, attributes="", more="", size=16, **values):
    """Four heads share two. `lengths` are those of the rows, with their `count` new tokens."""
    rows, past = len(lengths), (len(lengths), 2, held, size)
    values = {"q": (rows, count, 8 * size), "pk": past, "pv": past} | values
    values |= {"n": np.int32(lengths) - 1, "t": np.array(total or max(lengths), np.int32)}
    form = ", ".join(filter(None, ["num_heads=4, kv_num_heads=2", attributes]))
    new = "q, k, v" if "k" in values else 'q, "", ""'
    node = f"com.microsoft.GroupQueryAttention<{form}>({new}, pk, pv, n, t{more})"
    return case(f"y, y1, y2 = {node}", **values)


def turning(lengths, attributes="", more="", pairs=8, known=200, **values):
    attributes = ", ".join(filter(None, ["do_rotary=1", attributes]))
    values |= {"c": weight(known, pairs), "s": Weight(floats(known, pairs, seed=9))}
    return grouped(lengths, attributes=attributes, more=f", c, s{more}", **values)


def rotary(attributes="", x=(2, 3, 32), ids=((4, 0, 8), (1, 1, 2)), pairs=8):
    tables = {"c": weight(9, pairs), "s": (9, pairs)}
    node = f"com.microsoft.RotaryEmbedding{attributes}(x, i, c, s)"
    return case(node, x=x, i=np.array(ids), **tables)


def multi_head(inputs="", attributes="", outputs="y", **values):
    values = {"q": (2, 3, 16), "k": (2, 3, 16), "v": (2, 3, 24)} | values
    node = f"com.microsoft.MultiHeadAttention<num_heads=2{attributes}>(q, k, v{inputs})"
    return case(f"{outputs} = {node}", **values)


PACKED = [
    packed((1, 1)),
    packed((2, 3), zeros="packed", depth=96, more=', "", c', c=weight(19)),
    packed((67,), depth=300, columns=16, block=16),
    packed((2,), depth=70, block=64, zeros="floats"),
    packed((), bits=8, zeros="packed"),
    packed((5,), bits=2, depth=512, block=256),
    packed((0,)),
    lookup(codes(19, 24)),
    lookup(codes(19, 20), codes(19, 2)),
    lookup(codes(19, 48), codes(19, 3), bits=8),
    lookup(codes(19, 48, dtype=INT4)),
    lookup(codes(19, 48, dtype=UINT4)),
    lookup(codes(19, 40, dtype=INT4), codes(19, 3, dtype=INT4)),
    lookup(codes(19, 24), indices=[19, 2, -20, 2**40]),
    dequantized(INT4),
    dequantized(UINT4),
    dequantized(UINT4, zeros=True),
    dequantized(INT8, zeros=True),
    dequantized(INT4, "Gemm(x, d)", zeros=True),
    case("DequantizeLinear<axis=1, block_size=2>(w, s)", 21, w=codes(3, 5, dtype=INT4), s=(3, 3)),
]

APART = {"q": (2, 1, 64), "k": (2, 1, 32), "v": (2, 1, 32)}
GROUPED = [
    grouped([8, 3], **APART),
    grouped([5, 2], count=5, held=0, attributes="local_window_size=2"),  # padded on the right
    grouped([8, 3], attributes="local_window_size=0", **APART),
    turning([6], count=2, q=(1, 2, 64), k=(1, 0, 32), v=(1, 0, 32)),  # on another layer's cache
    grouped([150], count=3, held=160, size=72, attributes="scale=0.5, softcap=2.0"),
    grouped([140, 9], held=139, attributes="local_window_size=70, smooth_softmax=1"),
    grouped([70], 2, 68, more=', "", "", "", b, h', b=(1, 4, 2, 70), h=(4,)),
    turning([8, 1]),
    turning([4], count=4, held=9, attributes="rotary_interleaved=1, local_window_size=2"),
    turning([6], count=2, size=32, total=9),
    turning([8, 3], more=", i", i=np.array([[30, 2], [5, 6]])),
    turning([3, 3], count=3, held=0, more=", i", i=np.array([[5, 6, 7], [0, 1, 2]])),
]

ROTARY = [
    rotary(),
    rotary("<interleaved=1>", x=(2, 2, 3, 16), ids=[6]),
    rotary("<num_heads=2, rotary_embedding_dim=6>", pairs=3),
    rotary("<num_heads=2, rotary_embedding_dim=6>"),
]

PASTS = {"pk": (2, 2, 4, 8), "pv": (2, 2, 4, 8), "v": (2, 3, 16), "outputs": "y, y1, y2"}
MULTI_HEAD = [
    multi_head(", b, m", b=(56,), m=np.int32([3, 1])),
    multi_head(', "", m', ", scale=0.7", m=np.int32(floats(2, 3, 3) > -1)),
    multi_head("", ", unidirectional=1", k=(2, 5, 16), v=(2, 5, 16)),
    multi_head(", b", k=(2, 2, 5, 8), v=(2, 2, 5, 8), b=(48,)),
    multi_head(
        ', "", m, a, pk, pv',
        ", unidirectional=1",
        m=np.int32([[1] * 7, [0] * 2 + [1] * 5]),
        a=(1, 2, 3, 7),
        **PASTS,
    ),
]

# The first query may see no key, and the mask says so with the lowest float.
LOWEST = np.finfo(np.float32).min
BLIND = case(
    "Attention(q, q, q, m)", 23, q=(1, 1, 2, 8), m=np.float32([[LOWEST, LOWEST], [LOWEST, 0]])
)

DECODING = [*PACKED, *GROUPED, *ROTARY, *MULTI_HEAD, BLIND]

FEW_ROWS = [
    packed((3,), depth=544),
    packed((11,), zeros="packed"),
    case("p = MatMul(a, b) y = Add(p, c)", a=(1, 1, 70), b=weight(70, 19), c=(19,)),
    case("Gemm<transB=1>(a, b)", a=(5, 9), b=(33, 9)),
]

# Lengths and positions that lie outside a cache or a table.
PAST_THE_END = [
    *(grouped([8, length], total=8) for length in (0, -5, 9, 2**31 - 1)),
    grouped([2], count=3, total=9),
    grouped([12], total=20),  # its past has only 7
    grouped([8], q=(1, 1, 64), k=(1, 0, 32), v=(1, 0, 32)),
    grouped([8], more=', "", "", "", b', b=(1, 1, 1, 7)),
    turning([8, 1], known=7),
    *(turning([8], more=", i", i=np.array([[position]])) for position in (200, -1, 2**32)),
    rotary(ids=[[0, 1, 9], [0, 0, 0]]),
    rotary(ids=[2**63 - 1]),
    rotary(ids=[7]),
]
