"""Operators that sort: TopK, and ScatterND, where each element searches the sorted updates."""

import math

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.codegen.source import C_TYPES
from stageline.pipeline.kernels.operators.indexing import CHECK_INDEX, out_of_bounds
from stageline.pipeline.kernels.operators.operator import Call, NodeContext, axis_of, operator
from stageline.pipeline.kernels.tensor import BOOL, INT, Tensor


def _merge(descending: bool) -> str:
    """C that finds one element of two merged runs, by a search for how many come from the left."""

    def overtakes(right: str, left: str) -> str:
        """A NaN is the largest number."""
        keys = [f"x(row * length + runs({place}))" for place in (right, left)]
        large, small = keys if descending else reversed(keys)
        return f"({large} > {small} || ({large} != {large} && {small} == {small}))"

    return f"""
const int row = first / merged / pairs, pair = first / merged % pairs;
const int left = row * pitch + 2 * pair * width, right = left + width;
const int rest = length - 2 * pair * covered;
const int lefts = min(width, rest), rights = min(width, max(rest - covered, 0));
const int place = min(first % merged, lefts + rights - 1);  // a short run repeats its last
int taken = max(place - rights, 0);
for (int most = min(place, lefts); taken < most;) {{
    const int middle = taken + (most - taken) / 2;
    if {overtakes("right + place - middle - 1", "left + middle")} most = middle;
    else taken = middle + 1;
}}
int from = left + taken;
if (taken == lefts) from = right + place - taken;
else if (place - taken < rights)
    if {overtakes("right + place - taken", "from")} from = right + place - taken;
"""


def _argsort(builder: Builder, x: Tensor, count: int, descending: bool = False) -> Tensor:
    """The positions of the first `count` in each row of the dense x, as a flat tensor.

    It is a stable merge sort, with a launch for each round. A run keeps only its first `count`.
    """
    length, rows = x.shape[-1], math.prod(x.shape[:-1])
    runs, pitch = Tensor.constant(np.arange(length, dtype=INT)), 0
    if not count:
        return runs.select(0, range(0))
    for doubling in range((length - 1).bit_length() or 1):
        covered = 2**doubling  # so many elements of x went into each run
        pairs, merged = -(-length // (2 * covered)), min(2 * covered, count)
        runs = builder.produce(
            Tensor.empty(INT, [rows * pairs * merged]),
            1,
            _merge(descending),
            "runs(from)",
            x=x,
            runs=runs,
            length=length,
            pitch=pitch,
            covered=covered,
            width=min(covered, count),
            pairs=pairs,
            merged=merged,
        )
        pitch = pairs * merged
    return runs


@operator("TopK", on_host=[1], limits={"unsorted": lambda c: not c.attribute("sorted", 1)})
def top_k(builder: Builder, call: Call) -> list[Tensor]:
    x, (count,) = call.tensor(0), call.integers(1) if call.has(1) else [call.attribute("k")]
    axis = axis_of(call.attribute("axis", -1), x.rank)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"cannot take {count} of {x.shape[axis]} elements")
    order = [*(i for i in range(x.rank) if i != axis), axis]
    rows = builder.dense(x, order).permute(order)
    positions = _argsort(builder, rows, count, call.attribute("largest", 1))
    shape = [count if i == axis else size for i, size in enumerate(x.shape)]
    values = builder.produce(
        Tensor.empty(x.dtype, shape, order),
        count,
        "const int row = first / kept * length;",
        "x(row + positions(first + at))",
        x=rows,
        positions=positions,
        kept=count,
        length=x.shape[axis],
    )
    return [values, Tensor(positions.buffer, values.shape, values.strides)]


_LOCATE = f"""
int valid = 1, target = 0;
for (int axis = 0; axis < rank; axis++) {{
    const int length = lengths(axis);
    i64 index = indices(first * rank + axis);
    {CHECK_INDEX}
    target = valid ? target * length + (int)index : -1;
}}
"""
_FIND_UPDATES = """
const int slice = first / inner;
int next = 0;
for (int most = picks; next < most;) {
    const int middle = next + (most - next) / 2;
    if (targets(order(middle)) < slice) next = middle + 1;
    else most = middle;
}
"""
_FOLDS = {
    "none": "y",
    "add": "x + y",
    "mul": "x * y",
    "max": "x > y ? x : y",
    "min": "x < y ? x : y",
}


def _reduction(context: NodeContext) -> str:
    return str(context.attribute("reduction", "none"))


@operator(
    "ScatterND",
    limits={
        "with the reduction `mean`": lambda context: _reduction(context) not in _FOLDS,
        "reducing bools": lambda context: context.dtype == BOOL and _reduction(context) != "none",
    },
)
def scatter_nd(builder: Builder, call: Call) -> Tensor:
    """Updates of one element are applied in their order, so the result is that of the CPU."""
    data, indices, updates = map(builder.dense, call.tensors())
    *picks, rank = indices.shape
    if rank > data.rank or updates.shape != (*picks, *data.shape[rank:]):
        raise ValueError(
            f"indices of {list(indices.shape)} and updates of {list(updates.shape)} "
            f"do not fit {list(data.shape)}"
        )
    targets, order = _sort_targets(builder, call, indices, data)
    fold, c_type = _FOLDS[_reduction(call)], C_TYPES[data.dtype]
    wraps = data.dtype.kind != "f" and "?" not in fold  # C promises that only of unsigned integers
    prepare = f"""{_FIND_UPDATES}
{c_type} folded[SPAN];
for (int at = 0; at < count; at++) folded[at] = data(first + at);
for (; next < picks && targets(order(next)) == slice; next++)
    for (int at = 0; at < count; at++) {{
        const {"u64" if wraps else c_type} x = folded[at];
        const {c_type} y = updates(order(next) * inner + first % inner + at);
        folded[at] = {fold};
    }}"""
    inner = math.prod(data.shape[rank:])
    return builder.produce(
        Tensor.empty(data.dtype, data.shape),
        inner,
        prepare,
        "folded[at]",
        data=data,
        updates=updates,
        targets=targets,
        order=order,
        picks=targets.size,
        inner=inner,
    )


def _sort_targets(
    builder: Builder, call: Call, indices: Tensor, data: Tensor
) -> tuple[Tensor, Tensor]:
    """The slice of `data` that each update goes to, and the order that sorts those numbers."""
    *picks, rank = indices.shape
    lengths, known = np.array(data.shape[:rank], INT), call.known(1)
    if known is not None and ((-lengths <= known) & (known < lengths)).all():
        pitches = [math.prod(data.shape[axis + 1 : rank]) for axis in range(rank)]
        targets = (known % lengths * pitches).sum(-1).astype(INT).reshape(-1)
        return Tensor.constant(targets), Tensor.constant(targets.argsort(stable=True).astype(INT))
    found = builder.produce(
        Tensor.empty(INT, [math.prod(picks)]),
        1,
        _LOCATE,
        "target",
        indices=indices,
        lengths=Tensor.constant(lengths),
        rank=rank,
        **out_of_bounds(builder, call, data),
    )
    return found, _argsort(builder, found, found.size)
