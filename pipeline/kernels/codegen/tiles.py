"""The kernels of products. A work-group computes one tile of the result, and then its maps."""

from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.kernels.codegen.body import Body
from stageline.pipeline.kernels.codegen.source import constants, launch, load, pointer_type
from stageline.pipeline.kernels.fusion import Group
from stageline.pipeline.kernels.packed import PANEL
from stageline.pipeline.kernels.program import Launch
from stageline.pipeline.kernels.steps import Argument, Product
from stageline.pipeline.kernels.tensor import HALF, Tensor


class Tile(NamedTuple):
    """The block of a product's result that one work-group computes."""

    rows: int
    columns: int
    patch_rows: int  # each thread keeps a patch of the tile in registers
    patch_columns: int

    @property
    def threads(self) -> int:
        return (self.rows // self.patch_rows) * (self.columns // self.patch_columns)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


# Six rows fill the 16 registers of AVX2, and twelve suit AVX-512.
SERIAL_TILES = [Tile(rows, PANEL, rows, PANEL) for rows in (6, 4, 12, 1)]
GPU_TILES = [Tile(32, 32, 4, 4), Tile(64, 64, 4, 4), Tile(128, 128, 8, 8), Tile(8, 16, 1, 2)]

# Neighbouring work-groups share the columns of b, which then stay in the cache.
_PLACE = """
const int down = (M + ROWS - 1) / ROWS, across = (N + COLUMNS - 1) / COLUMNS;
const int top = GROUP % down * ROWS, left = GROUP / down % across * COLUMNS;
const int outer = GROUP / down / across / inners, inner = GROUP / down / across % inners;
const int a_batch = outer * a_step0 + inner * a_step1, b_batch = outer * b_step0 + inner * b_step1;
const int out_batch = outer * out_step0 + inner * out_step1;
"""


def tiled(group: Group, tile: Tile) -> Launch:
    product, body = group.head, Body(group, group.stored)
    assert isinstance(product, Product)
    arguments = _arguments(product)
    text = _serial(product, body, arguments) if tile.threads == 1 else _parallel(product, body)
    sizes = constants(
        ROWS=tile.rows, COLUMNS=tile.columns, DOWN=tile.patch_rows, ACROSS=tile.patch_columns
    )
    outers, inners, rows, columns = product.out.shape
    groups = outers * inners * -(-rows // tile.rows) * -(-columns // tile.columns)
    arguments |= body.arguments
    text = f"{sizes}{_PLACE}{text}"
    return launch(body.nodes, text, groups, tile.threads, arguments, body.functions)


def _arguments(product: Product) -> dict[str, Argument]:
    a, b, out, window = product.a, product.b, product.out, product.window
    _, inners, rows, columns = out.shape
    arguments: dict[str, Argument] = {"a": a, "b": b, "inners": inners}
    arguments |= {"M": rows, "N": columns, "K": b.shape[2]}
    a_steps = a.strides
    if window:  # a row of `a` is then a pixel's channels
        a_steps = 0, a.shape[-1] // inners, a.shape[-1], 1
        arguments |= window.arguments | {"channels": a_steps[1]}
    for name, steps in ("a", a_steps), ("b", b.strides), ("out", out.strides[:3]):
        arguments |= {f"{name}_step{axis}": step for axis, step in enumerate(steps)}
    return arguments


def _serial(product: Product, body: Body, arguments: dict[str, Argument]) -> str:
    """Each value of `a` is spread over a vector, and multiplies a panel's row of `b`.

    Rows and columns past the end repeat the last one, and are not stored.
    """
    a, b, window = product.a, product.b, product.window
    if b.is_constant:
        arguments["b"] = panels = _pack(b)
        arguments |= {"b_step0": panels.strides[0], "b_step1": panels.strides[1]}
        vector = "vload_half16" if b.dtype == HALF else "vload16"
        load_b = f"const float16 panel = {vector}(k, b + b_batch + left * K);"
    else:
        load_b = """float lanes[COLUMNS];
UNROLL for (int j = 0; j < COLUMNS; j++)
    lanes[j] = b(b_batch + k * b_step2 + min(left + j, N - 1) * b_step3);
const float16 panel = vload16(0, lanes);"""
    if window:
        arguments["zeros"] = Tensor.constant(np.zeros(a.shape[-1], a.dtype))
        taps, depth = "K / channels", "channels"
        row = f"""{window.locate("min(top + i, M - 1)")}
row[i] = inside ? a + a_batch + pixel * a_step2 : zeros;"""
    else:
        taps, depth, row = "1", "K", "row[i] = a + a_batch + min(top + i, M - 1) * a_step2;"
    step = "c" if window or a.strides[3] == 1 else "c * a_step3"
    return f"""
float16 sums[ROWS];
UNROLL for (int i = 0; i < ROWS; i++) sums[i] = 0.0f;
for (int tap = 0; tap < {taps}; tap++) {{
    {pointer_type(a.dtype)} row[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) {{ {row} }}
    for (int c = 0; c < {depth}; c++) {{
        const int k = tap * {depth} + c;
        {load_b}
        UNROLL for (int i = 0; i < ROWS; i++)
            sums[i] = multiply_add16(spread({load(a.dtype, "row[i]", step)}), panel, sums[i]);
    }}
}}

float results[ROWS][COLUMNS];
UNROLL for (int i = 0; i < ROWS; i++) vstore16(sums[i], 0, results[i]);
const int count = min((int)COLUMNS, N - left);
for (int i = 0; i < min((int)ROWS, M - top); i++) {{
    const int first = out_batch + (top + i) * out_step2 + left;
    {body.locate}
    VECTORIZE for (int at = 0; at < count; at++) {{
        const float value = results[i][at];
        {body.finish()}
    }}
}}"""


def _pack(b: Tensor) -> Tensor:
    """[outer, inner, panels, K, PANEL], so that a tile reads its part of `b` straight through."""
    batches = b.shape[:2]
    for axis in (0, 1):
        b = b if b.strides[axis] else b.select(axis, range(1))
    *distinct, depth, columns = b.shape
    shape = -(-columns // PANEL), depth, PANEL
    return b.derive(_panels, b.dtype, (*distinct, *shape)).broadcast((*batches, *shape))


def _panels(b: Array) -> Array:
    padded = np.pad(b, [(0, 0)] * 3 + [(0, -b.shape[3] % PANEL)])
    return padded.reshape(*b.shape[:3], -1, PANEL).swapaxes(2, 3)


def _parallel(product: Product, body: Body) -> str:
    """The threads bring DEPTH values of k into local memory together, for all of them to use."""
    if product.window:
        load_a = f"""const int tap = k / channels;
{product.window.locate("top + i")}
if (inside) loaded = a(a_batch + pixel * a_step2 + k - tap * channels);"""
    else:
        load_a = "loaded = a(a_batch + (top + i) * a_step2 + k * a_step3);"
    load_b = "loaded = b(b_batch + k * b_step2 + (left + i) * b_step3);"
    a_along_k = bool(product.window) or product.a.strides[3] == 1
    return f"""
enum {{ DEPTH = 16 }};
LOCAL float a_tile[DEPTH][ROWS + 4], b_tile[DEPTH][COLUMNS + 4];  // padded against bank conflicts
const int row = THREAD / (COLUMNS / ACROSS) * DOWN, column = THREAD % (COLUMNS / ACROSS) * ACROSS;
float sums[DOWN][ACROSS];
UNROLL for (int i = 0; i < DOWN; i++)
    UNROLL for (int j = 0; j < ACROSS; j++) sums[i][j] = 0.0f;

for (int done = 0; done < K; done += DEPTH) {{
    {_fill("a_tile", "ROWS", "top + i < M", load_a, a_along_k)}
    {_fill("b_tile", "COLUMNS", "left + i < N", load_b, product.b.strides[2] == 1)}
    BARRIER;
    for (int k = 0; k < DEPTH; k++)
        UNROLL for (int i = 0; i < DOWN; i++)
            UNROLL for (int j = 0; j < ACROSS; j++)
                sums[i][j] = multiply_add(a_tile[k][row + i], b_tile[k][column + j], sums[i][j]);
    BARRIER;
}}

UNROLL for (int i = 0; i < DOWN; i++) if (top + row + i < M) {{
    const int first = out_batch + (top + row + i) * out_step2 + left + column;
    {body.locate}
    UNROLL for (int at = 0; at < ACROSS; at++) if (left + column + at < N) {{
        const float value = sums[i][at];
        {body.finish()}
    }}
}}"""


def _fill(tile: str, width: str, exists: str, code: str, along_k: bool) -> str:
    """Neighbouring threads load what lies side by side in memory."""
    i, depth = ("e / DEPTH", "e % DEPTH") if along_k else (f"e % {width}", f"e / {width}")
    return f"""UNROLL for (int turn = 0; turn < {width} * DEPTH / THREADS; turn++) {{
    const int e = turn * THREADS + THREAD, i = {i}, k = done + {depth};
    float loaded = 0.0f;
    if (k < K && {exists}) {{ {code} }}
    {tile}[k - done][i] = loaded;
}}"""
