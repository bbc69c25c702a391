"""The tiled matrix product behind MatMul, Gemm and Conv, which differ in how they read it in."""

from string import Template

from stageline.pipeline.kernels.builder import Argument, Builder
from stageline.pipeline.kernels.program import Tensor

_TILE = 64  # a work-group computes TILE x TILE results,
_PATCH = 8  # each of its threads PATCH x PATCH of them, in registers,
_DEPTH = 16  # from DEPTH values of k at a time, which the group keeps in local memory.

# A thread for each row and column of the tile lets it load just its own, so whatever depends only
# on that row or column is worked out once, in $prepare.
assert (_TILE // _PATCH) ** 2 == _TILE

_PRODUCT = Template(f"""
#define TILE {_TILE}
#define PATCH {_PATCH}
#define DEPTH {_DEPTH}
LOCAL float a_tile[DEPTH][TILE];
LOCAL float b_tile[DEPTH][TILE];
const int across = (N + TILE - 1) / TILE, down = (M + TILE - 1) / TILE;
const int batch = GROUP / across / down;
const int top = GROUP / across % down * TILE, left = GROUP % across * TILE;
const int m = top + THREAD, n = left + THREAD;
const int row = THREAD / (TILE / PATCH) * PATCH, column = THREAD % (TILE / PATCH) * PATCH;
$prepare

float sums[PATCH][PATCH];
for (int i = 0; i < PATCH; i++)
    for (int j = 0; j < PATCH; j++) sums[i][j] = 0.0f;

for (int first = 0; first < K; first += DEPTH) {{
    for (int k = first; k < first + DEPTH; k++) {{
        float a_mk = 0.0f, b_kn = 0.0f;
        if (k < K && m < M) {{ $load_a }}
        if (k < K && n < N) {{ $load_b }}
        a_tile[k - first][THREAD] = a_mk;
        b_tile[k - first][THREAD] = b_kn;
    }}
    BARRIER;
    for (int k = 0; k < DEPTH; k++) {{
        #pragma unroll
        for (int i = 0; i < PATCH; i++) {{
            #pragma unroll
            for (int j = 0; j < PATCH; j++)
                sums[i][j] += a_tile[k][row + i] * b_tile[k][column + j];
        }}
    }}
    BARRIER;
}}

#pragma unroll
for (int i = 0; i < PATCH; i++) {{
    #pragma unroll
    for (int j = 0; j < PATCH; j++)
        if (top + row + i < M && left + column + j < N)
            out[(batch * M + top + row + i) * N + left + column + j] = sums[i][j];
}}
""")


def product_kernel(prepare: str, load_a: str, load_b: str) -> str:
    """The text of out[batch, m, n] = the sum over k of a_mk * b_kn, given code that sets those."""
    return _PRODUCT.substitute(prepare=prepare, load_a=load_a, load_b=load_b)


def multiply(
    builder: Builder, kernel: str, out: Tensor, depth: int, /, **arguments: Argument
) -> None:
    """Launch a `product_kernel` into a dense `out` of shape [batches, M, N]."""
    batches, rows, columns = out.shape
    groups = batches * -(-rows // _TILE) * -(-columns // _TILE)
    builder.launch(kernel, groups, _TILE, out=out, M=rows, N=columns, K=depth, **arguments)
