"""The elementwise operators, defined as users define theirs.

The NumPy versions do the arithmetic on shapes. Comparisons are written so that a NaN comes
through, as it does on the CPU.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stageline.common.arrays import Array
from stageline.pipeline.kernels.definition import Elementwise, defined_in, elementwise
from stageline.pipeline.kernels.operators.operator import OPERATORS, Operator

_ANGLES = "sin", "cos", "tan", "sinh", "cosh", "tanh"
_SOFTPLUS = "(x > 0 ? x : 0.0f) + log1p(exp(-fabs(x)))"


def _unary(name: str, kernel: str, function: Callable[[Array], Any]) -> Elementwise:
    return elementwise(name, kernel)(lambda x: function(x))


def _binary(name: str, kernel: str, function: Callable[[Array, Array], Any]) -> Elementwise:
    return elementwise(name, kernel)(lambda x, y: function(x, y))


@elementwise("LeakyRelu", "x < 0 ? alpha * x : x")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> ArrayLike:
    return np.where(x < 0, alpha * x, x)


@elementwise("ThresholdedRelu", "x > alpha ? x : 0")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> ArrayLike:
    return np.where(x > alpha, x, 0)


@elementwise("Elu", "x < 0 ? alpha * expm1(x) : x")
def elu(x: Array, *, alpha: float = 1.0) -> ArrayLike:
    return np.where(x < 0, alpha * np.expm1(x), x)


@elementwise("Celu", "x < 0 ? alpha * expm1(x / alpha) : x")
def celu(x: Array, *, alpha: float = 1.0) -> ArrayLike:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@elementwise("Selu", "gamma * (x < 0 ? alpha * expm1(x) : x)")
def selu(x: Array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> ArrayLike:
    return gamma * np.where(x < 0, alpha * np.expm1(x), x)


@elementwise("HardSigmoid", "const float y = alpha * x + beta; return y < 0 ? 0 : y > 1 ? 1 : y;")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> ArrayLike:
    return np.clip(alpha * x + beta, 0, 1)


@elementwise("HardSwish", "const float y = x / 6 + 0.5f; return x * (y < 0 ? 0 : y > 1 ? 1 : y);")
def hard_swish(x: Array) -> ArrayLike:
    return x * np.clip(x / 6 + 0.5, 0, 1)


@elementwise("Swish", "x / (1.0f + exp(-alpha * x))")
def swish(x: Array, *, alpha: float = 1.0) -> ArrayLike:
    return np.asarray(x / (1 + np.exp(-alpha * x)))


@elementwise("IsInf", "x == INFINITY ? detect_positive : x == -INFINITY && detect_negative")
def is_inf(x: Array, *, detect_positive: int = 1, detect_negative: int = 1) -> ArrayLike:
    return np.where(np.isinf(x), np.where(x > 0, detect_positive, detect_negative), 0).astype(bool)


@elementwise("IsNaN", "x != x")
def is_nan(x: Array) -> ArrayLike:
    return np.isnan(x)


@elementwise("Where", "condition ? x : y")
def where(condition: Array, x: Array, y: Array) -> ArrayLike:
    return np.where(condition, x, y)


DEFINITIONS = [
    *defined_in(globals()),
    _unary("Abs", "x <= 0 ? 0 - x : x", np.abs),
    _unary("BitwiseNot", "~x", np.invert),
    _unary("Erf", "erf((float)x)", np.vectorize(math.erf, otypes=[float])),
    _unary("Mish", f"x * tanh({_SOFTPLUS})", lambda x: x * np.tanh(np.logaddexp(0, x))),
    _unary("Neg", "-x", np.negative),
    _unary("Not", "!x", np.logical_not),
    _unary("Reciprocal", "1.0f / x", np.reciprocal),
    _unary("Relu", "x < 0 ? 0 : x", lambda x: np.maximum(x, 0)),
    _unary("Round", "rint(x)", np.rint),
    _unary("Sigmoid", "1.0f / (1.0f + exp(-x))", lambda x: 1 / (1 + np.exp(-x))),
    _unary("Sign", "x > 0 ? 1 : x < 0 ? -1 : x", np.sign),
    _unary("Softplus", _SOFTPLUS, lambda x: np.logaddexp(0, x)),
    _unary("Softsign", "x / (1.0f + fabs(x))", lambda x: x / (1 + np.abs(x))),
    *(
        _unary(name.title(), f"{name}(x)", getattr(np, name))
        for name in ("ceil", "floor", "exp", "log", "sqrt", *_ANGLES)
    ),
    *(_unary(f"A{name}", f"a{name}(x)", getattr(np, f"arc{name}")) for name in _ANGLES),
    _binary("Add", "x + y", np.add),
    _binary("Sub", "x - y", np.subtract),
    _binary("Mul", "x * y", np.multiply),
    _binary("PRelu", "x < 0 ? x * y : x", lambda x, y: np.where(x < 0, x * y, x)),
    _binary("Equal", "x == y", np.equal),
    _binary("Greater", "x > y", np.greater),
    _binary("GreaterOrEqual", "x >= y", np.greater_equal),
    _binary("Less", "x < y", np.less),
    _binary("LessOrEqual", "x <= y", np.less_equal),
    _binary("And", "x && y", np.logical_and),
    _binary("Or", "x || y", np.logical_or),
    _binary("Xor", "!x != !y", np.logical_xor),
    _binary("BitwiseAnd", "x & y", np.bitwise_and),
    _binary("BitwiseOr", "x | y", np.bitwise_or),
    _binary("BitwiseXor", "x ^ y", np.bitwise_xor),
]
# Integers wrap around, as on the CPU. C promises that only of unsigned ones.
_WRAPPING = {
    "Abs": "(u64)x * ((x > 0) - (x < 0))",  # the usual form becomes a call that Oclgrind lacks
    "Neg": "0 - (u64)x",
    "Add": "(u64)x + y",
    "Sub": "(u64)x - y",
    "Mul": "(u64)x * y",
    "PRelu": "x < 0 ? (u64)x * y : x",
}
OPERATORS.update({each.name: Operator.of(each, _WRAPPING.get(each.name)) for each in DEFINITIONS})
