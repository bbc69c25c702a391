"""How far one tensor is from another."""

import math
from collections.abc import Iterable

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.core.plan import Placement

TOLERANCE = 1e-4  # this allows for float32 that is summed in another order
# Times that room, for types with fewer bits: 13 fewer in float16 and TF32, and 16 in bfloat16.
_ROOM: dict[Precision, int] = {"fp32": 1, "tf32": 100, "fp16": 100, "bf16": 500}
# Dynamic quantization rounds to 255 steps, so a last bit can move a value by a whole step. That
# moves more values in the next layer, unless the reference is given the same roundings.
ONE_STEP, QUANTIZED_TOLERANCE = 1 / 255, 5e-2

# A masked logit, such as -10000 or -1e9, would make every other difference look small.
_MASKED = 5000


def difference(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected value.

    It is infinite unless the types and shapes match, and whatever is not a finite float is equal.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    masked = (np.abs(expected) > _MASKED) & np.isclose(actual, expected, rtol=1e-6)
    compared = finite & ~masked
    right = expected[compared].astype(np.float64)
    largest, error = np.abs(right).max(initial=0), np.abs(actual[compared] - right).max(initial=0)
    return float(error / largest) if largest else math.inf if error else 0.0


def quantized_difference(actual: Array, expected: Array) -> float:
    """The largest difference of two uint8 tensors, as a share of that type's range."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    return int(np.abs(actual.astype(int) - expected).max(initial=0)) / 255


def tolerance_for(array: Array, tolerance: float = TOLERANCE) -> float:
    """`tolerance` may have been widened already, and float16 must not get its room twice."""
    return max(tolerance, TOLERANCE * _ROOM["fp16"]) if array.dtype == np.float16 else tolerance


def widened(tolerance: float, placements: Iterable[Placement], float16: bool = False) -> float:
    """The tolerance for these workers' results, from a model that may have `float16` tensors."""
    rooms = [_ROOM[each.precision] for each in placements]
    return tolerance * max(*rooms, _ROOM["fp16" if float16 else "fp32"])


def is_comparable(array: Array) -> bool:
    """Whether it has any value that a wrong computation would be unlikely to give as well."""
    return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)
