"""The operators that GPU stages run. Each module adds its own to `OPERATORS`."""

from stageline.pipeline.kernels.operators import (  # noqa: F401
    arithmetic,
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    reductions,
    resize,
    windows,
)
from stageline.pipeline.kernels.operators.operator import OPERATORS, Call, NodeContext, Operator

__all__ = ["OPERATORS", "Call", "NodeContext", "Operator"]
