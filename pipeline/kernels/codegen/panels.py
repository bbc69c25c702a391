"""The kernels of products that read each weight for only a few rows, as decoding does.

Memory bounds these, so a work-group goes straight through one panel of columns. On a GPU its
threads divide the depth among them, since the columns alone would leave most of the device idle.
"""

from stageline.pipeline.kernels.codegen.body import Body
from stageline.pipeline.kernels.codegen.source import constants, launch
from stageline.pipeline.kernels.fusion import Group
from stageline.pipeline.kernels.packed import PANEL
from stageline.pipeline.kernels.program import Launch
from stageline.pipeline.kernels.steps import Argument, PackedProduct, Product

MOST_ROWS = 8  # that one of a GPU's threads keeps sums for
SLICES = 4, 16  # of the depth, each with a thread for every column

_SERIAL_ROWS, _SERIAL_PATCH = 64, 4

_PLACE = """
const int down = (M + ROWS - 1) / ROWS, top = GROUP % down * ROWS, panel = GROUP / down;
const int rows = min((int)ROWS, M - top), left = panel * PANEL, count = min((int)PANEL, N - left);
"""
_PACKING = """
enum { CODES = 32 / BITS, WORDS = BLOCK / CODES };
const int blocks = K / BLOCK;
"""


def parallel(group: Group, slices: int) -> Launch:
    product, body = group.head, Body(group, group.stored)
    assert isinstance(product, Product | PackedProduct)
    rows = min(1 << (product.out.shape[-2] - 1).bit_length(), MOST_ROWS)
    if isinstance(product, PackedProduct):
        arguments, summing = _arguments(product), _sum_packed(product)
    else:
        arguments, summing = _sum_floats(product)
    text = f"""{constants(SLICES=slices)}
const int at = THREAD % PANEL, slice = THREAD / PANEL;
float sums[ROWS];
UNROLL for (int i = 0; i < ROWS; i++) sums[i] = 0.0f;
{summing}
LOCAL float parts[ROWS][SLICES][PANEL];
UNROLL for (int i = 0; i < ROWS; i++) parts[i][slice][at] = sums[i];
BARRIER;
for (int i = slice; i < rows && at < count; i += SLICES) {{
    float value = 0.0f;
    UNROLL for (int part = 0; part < SLICES; part++) value += parts[i][part][at];
    const int first = (top + i) * N + left;
    {body.locate}
    {body.finish()}
}}"""
    return _launch(product, body, text, rows, slices * PANEL, arguments)


def _sum_floats(product: Product) -> tuple[dict[str, Argument], str]:
    a, b = product.a, product.b
    arguments: dict[str, Argument] = {"a": a, "b": b, "K": b.shape[2]}
    arguments |= {"a_row": a.strides[2], "a_step": a.strides[3]}
    arguments |= {"b_step": b.strides[2], "b_column": b.strides[3]}
    text = """
const int column = (left + min(at, count - 1)) * b_column;
_Pragma("unroll 8") for (int k = slice; k < K; k += SLICES) {
    const float weight = b(column + k * b_step);
    UNROLL for (int i = 0; i < ROWS; i++)
        sums[i] = multiply_add(a((top + min(i, rows - 1)) * a_row + k * a_step), weight, sums[i]);
}"""
    return arguments, text


def _sum_packed(product: PackedProduct) -> str:
    zero = " - zero" if product.b.zeros else ""
    return f"""{_packing(product)}
for (int block = slice; block < blocks; block += SLICES) {{
    const int own = panel * blocks + block;
    const float scale = scales(own * PANEL + at);
    {"const float zero = zeros(own * PANEL + at);" if zero else ""}
    float within[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) within[i] = 0.0f;
    _Pragma("unroll 4") for (int w = 0; w < WORDS; w++) {{
        const unsigned word = codes((own * WORDS + w) * PANEL + at);
        UNROLL for (int j = 0; j < CODES; j += 4) {{
            float four[4];
            UNROLL for (int c = 0; c < 4; c++) four[c] = (float)CODE(word, j + c, BITS){zero};
            UNROLL for (int i = 0; i < ROWS; i++) {{
                const int from = (top + min(i, rows - 1)) * K + block * BLOCK + w * CODES + j;
                const float4 x = vload4(0, a + from);
                within[i] = multiply_add(x.x, four[0], within[i]);
                within[i] = multiply_add(x.y, four[1], within[i]);
                within[i] = multiply_add(x.z, four[2], within[i]);
                within[i] = multiply_add(x.w, four[3], within[i]);
            }}
        }}
    }}
    UNROLL for (int i = 0; i < ROWS; i++) sums[i] = multiply_add(within[i], scale, sums[i]);
}}"""


def serial(group: Group) -> Launch:
    """A CPU's vector holds a panel's columns. Its floats need no such kernel: see `tiles`."""
    product, body = group.head, Body(group, group.stored)
    assert isinstance(product, PackedProduct)
    block = "const int own = panel * blocks + block;\nconst float16 scale = vload16(own, scales);"
    zero = " - zero" if product.b.zeros else ""
    if zeros := product.b.zeros:
        c_type = "float" if zeros.dtype.kind == "f" else "char"  # `vload16` has no `signed char`
        block += f"\nconst float16 zero = convert_float16(vload16(own, (GLOBAL {c_type}*)zeros));"
    code = f"(convert_float16(as_int16(word << (32 - BITS - j * BITS)) >> (32 - BITS)){zero})"
    rows = 1 if product.out.shape[0] < _SERIAL_PATCH else _SERIAL_ROWS
    text = f"""{_packing(product)}
float results[ROWS][PANEL];
{(_one_row if rows == 1 else _many_rows)(block, code)}
for (int i = 0; i < rows; i++) {{
    const int first = (top + i) * N + left;
    {body.locate}
    VECTORIZE for (int at = 0; at < count; at++) {{
        const float value = results[i][at];
        {body.finish()}
    }}
}}"""
    return _launch(product, body, text, rows, 1, _arguments(product))


def _one_row(block: str, code: str) -> str:
    """Two sums take turns, so that neither waits for its last result."""
    return f"""float16 sum = 0.0f;
for (int block = 0; block < blocks; block++) {{
    {block}
    float16 within[2] = {{spread(0.0f), spread(0.0f)}};
    for (int w = 0; w < WORDS; w++) {{
        const uint16 word = vload16(own * WORDS + w, codes);
        GLOBAL float* x = a + top * K + block * BLOCK + w * CODES;
        UNROLL for (int j = 0; j < CODES; j++)
            within[j % 2] = multiply_add16(spread(x[j]), {code}, within[j % 2]);
    }}
    sum = multiply_add16(within[0] + within[1], scale, sum);
}}
vstore16(sum, 0, results[0]);"""


def _many_rows(block: str, code: str) -> str:
    """A stretch of weights is unpacked once, and stays in the nearest cache for all rows."""
    return f"""{constants(PATCH=_SERIAL_PATCH)}
enum {{ STRETCH = BLOCK < 256 ? 256 / BLOCK : 1 }};
float16 weights[STRETCH * BLOCK];
for (int done = 0; done < blocks; done += STRETCH) {{
    const int end = min(done + STRETCH, blocks);
    for (int block = done; block < end; block++) {{
        {block}
        for (int w = 0; w < WORDS; w++) {{
            const uint16 word = vload16(own * WORDS + w, codes);
            UNROLL for (int j = 0; j < CODES; j++)
                weights[(block - done) * BLOCK + w * CODES + j] = {code} * scale;
        }}
    }}
    for (int row = 0; row < rows; row += PATCH) {{
        GLOBAL float* x[PATCH];
        float16 sums[PATCH];
        UNROLL for (int i = 0; i < PATCH; i++) {{
            x[i] = a + (top + min(row + i, rows - 1)) * K + done * BLOCK;
            sums[i] = done ? vload16(0, results[row + i]) : spread(0.0f);
        }}
        for (int k = 0; k < (end - done) * BLOCK; k += 4)
            UNROLL for (int j = 0; j < 4; j++)
                UNROLL for (int i = 0; i < PATCH; i++)
                    sums[i] = multiply_add16(spread((x[i] + k)[j]), weights[k + j], sums[i]);
        UNROLL for (int i = 0; i < PATCH; i++) vstore16(sums[i], 0, results[row + i]);
    }}
}}"""


def _packing(product: PackedProduct) -> str:
    return constants(BITS=product.b.bits, BLOCK=product.b.block) + _PACKING


def _arguments(product: PackedProduct) -> dict[str, Argument]:
    return {"a": product.a, "K": product.b.depth, **product.b.tensors}


def _launch(
    product: Product | PackedProduct,
    body: Body,
    text: str,
    rows: int,
    threads: int,
    arguments: dict[str, Argument],
) -> Launch:
    height, width = product.out.shape[-2:]
    return launch(
        body.nodes,
        f"{constants(ROWS=rows, PANEL=PANEL)}{_PLACE}{text}",
        -(-height // rows) * -(-width // PANEL),
        threads,
        arguments | {"M": height, "N": width} | body.arguments,
        body.functions,
    )
