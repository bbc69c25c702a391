"""The operators that GPU stages run. Each module adds its own to `OPERATORS`."""

from stageline.pipeline.kernels.operators import (  # noqa: F401
    elementwise,
    movement,
    products,
    reductions,
    windows,
)
from stageline.pipeline.kernels.operators.operator import OPERATORS, Call, label

__all__ = ["OPERATORS", "Call", "label"]
