"""The operators that are one formula of their inputs, x and y, and their attributes.

Comparisons are written so that a NaN comes through, as it does on the CPU.
"""

import numpy as np

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import Call, operator
from stageline.pipeline.kernels.steps import Operand
from stageline.pipeline.kernels.tensor import INT, LONG, Tensor

_ANGLES = "sin", "cos", "tan", "sinh", "cosh", "tanh"
_SOFTPLUS = "(x > 0 ? x : 0.0f) + log1p(exp(-fabs(x)))"

FORMULAS = {
    **{name.title(): f"{name}(x)" for name in ("ceil", "floor", "exp", "log", "sqrt", *_ANGLES)},
    **{f"A{name}": f"a{name}(x)" for name in _ANGLES},
    "Abs": "x <= 0 ? 0 - x : x",
    "BitwiseNot": "~x",
    "Celu": "x < 0 ? alpha * expm1(x / alpha) : x",
    "Elu": "x < 0 ? alpha * expm1(x) : x",
    "Erf": "erf((float)x)",
    "HardSigmoid": "const float y = alpha * x + beta; return y < 0 ? 0 : y > 1 ? 1 : y;",
    "HardSwish": "const float y = x / 6 + 0.5f; return x * (y < 0 ? 0 : y > 1 ? 1 : y);",
    "IsInf": "x == INFINITY ? detect_positive : x == -INFINITY && detect_negative",
    "IsNaN": "x != x",
    "LeakyRelu": "x < 0 ? alpha * x : x",
    "Mish": f"x * tanh({_SOFTPLUS})",
    "Neg": "-x",
    "Not": "!x",
    "Reciprocal": "1.0f / x",
    "Relu": "x < 0 ? 0 : x",
    "Round": "rint(x)",
    "Selu": "gamma * (x < 0 ? alpha * expm1(x) : x)",
    "Sigmoid": "1.0f / (1.0f + exp(-x))",
    "Sign": "x > 0 ? 1 : x < 0 ? -1 : x",
    "Softplus": _SOFTPLUS,
    "Softsign": "x / (1.0f + fabs(x))",
    "Swish": "x / (1.0f + exp(-alpha * x))",
    "ThresholdedRelu": "x > alpha ? x : 0",
    "Add": "x + y",
    "Sub": "x - y",
    "Mul": "x * y",
    "PRelu": "x < 0 ? x * y : x",
    "Equal": "x == y",
    "Greater": "x > y",
    "GreaterOrEqual": "x >= y",
    "Less": "x < y",
    "LessOrEqual": "x <= y",
    "And": "x && y",
    "Or": "x || y",
    "Xor": "!x != !y",
    "BitwiseAnd": "x & y",
    "BitwiseOr": "x | y",
    "BitwiseXor": "x ^ y",
    "Where": "condition ? x : y",
}
# Integers wrap around, as on the CPU. C promises that only of unsigned ones.
_FOR_INTEGERS = FORMULAS | {
    "Abs": "(u64)x * ((x > 0) - (x < 0))",  # the usual form becomes a call that Oclgrind lacks
    "Neg": "0 - (u64)x",
    "Add": "(u64)x + y",
    "Sub": "(u64)x - y",
    "Mul": "(u64)x * y",
    "PRelu": "x < 0 ? (u64)x * y : x",
}
_DEFAULTS: dict[str, dict[str, np.generic]] = {
    "Celu": {"alpha": np.float32(1)},
    "Elu": {"alpha": np.float32(1)},
    "HardSigmoid": {"alpha": np.float32(0.2), "beta": np.float32(0.5)},
    "IsInf": {"detect_positive": np.int64(1), "detect_negative": np.int64(1)},
    "LeakyRelu": {"alpha": np.float32(0.01)},
    "Selu": {"alpha": np.float32(1.6732632), "gamma": np.float32(1.050701)},
    "Swish": {"alpha": np.float32(1)},
    "ThresholdedRelu": {"alpha": np.float32(1)},
}


@operator(*FORMULAS)
def elementwise(builder: Builder, call: Call) -> Tensor:
    op_type = call.node.op_type
    names = ("condition", "x", "y") if op_type == "Where" else ("x", "y")
    operands: dict[str, Operand] = dict(zip(names, call.tensors(), strict=False))
    for name, default in _DEFAULTS.get(op_type, {}).items():
        operands[name] = default.dtype.type(call.attribute(name, default))
    formulas = _FOR_INTEGERS if call.dtype.kind in "iu" else FORMULAS
    return builder.map(formulas[op_type], call.dtype, **operands)


def to_int64(builder: Builder, x: Tensor) -> Tensor:
    """Mesa 22 is wrong when it compares a constant with an int32 that was plainly converted."""
    formula = "(i64)((unsigned)x ^ 0x80000000u) - 0x80000000u" if x.dtype == INT else "x"
    return builder.map(formula, LONG, x=x)
