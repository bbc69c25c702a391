"""Operators that compute each element from the same position of their inputs."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.operator import FLOAT, Call, operator
from stageline.pipeline.kernels.program import Tensor
from stageline.proto.errors import ConfigError

BOOL = np.dtype("bool")

# The comparisons are written so that a NaN comes through, as it does on the CPU.
MAXIMUM = "{x} > {y} || {x} != {x} ? {x} : {y}"
MINIMUM = "{x} < {y} || {x} != {x} ? {x} : {y}"

_UNARY = {
    "Abs": "{x} < 0 ? -{x} : {x}",
    "Neg": "-{x}",
    "Not": "!{x}",
    "Relu": "{x} < 0 ? 0 : {x}",
}
_UNARY_FLOAT = {
    "Ceil": "ceil({x})",
    "Erf": "erf({x})",
    "Exp": "exp({x})",
    "Floor": "floor({x})",
    "Log": "log({x})",
    "Reciprocal": "1.0f / {x}",
    "Sigmoid": "1.0f / (1.0f + exp(-{x}))",
    "Sqrt": "sqrt({x})",
    "Tanh": "tanh({x})",
}
_ARITHMETIC = {
    "Add": "{x} + {y}",
    "Max": MAXIMUM,
    "Min": MINIMUM,
    "Mul": "{x} * {y}",
    "Sub": "{x} - {y}",
    "Sum": "{x} + {y}",
}
_TESTS = {
    "And": "{x} && {y}",
    "Equal": "{x} == {y}",
    "Greater": "{x} > {y}",
    "GreaterOrEqual": "{x} >= {y}",
    "Less": "{x} < {y}",
    "LessOrEqual": "{x} <= {y}",
    "Or": "{x} || {y}",
}
_GELU = {
    "none": "0.5f * {x} * (1.0f + erf({x} * 0.70710678f))",
    "tanh": "0.5f * {x} * (1.0f + tanh(0.79788456f * ({x} + 0.044715f * {x} * {x} * {x})))",
}


@operator(*_UNARY)
def unary(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    return builder.map(_UNARY[call.node.op_type], x.dtype, x=x)


@operator(*_UNARY_FLOAT)
def unary_float(builder: Builder, call: Call) -> Tensor:
    return builder.map(_UNARY_FLOAT[call.node.op_type], FLOAT, x=call.floats(0))


@operator(*_ARITHMETIC)
def arithmetic(builder: Builder, call: Call) -> Tensor:
    formula = _ARITHMETIC[call.node.op_type]
    return reduce(lambda x, y: builder.map(formula, x.dtype, x=x, y=y), call.tensors())


@operator(*_TESTS)
def comparison(builder: Builder, call: Call) -> Tensor:
    return builder.map(_TESTS[call.node.op_type], BOOL, x=call.tensor(0), y=call.tensor(1))


@operator("Div")
def divide(builder: Builder, call: Call) -> Tensor:
    return builder.map("{x} / {y}", FLOAT, x=call.floats(0), y=call.floats(1))


@operator("Pow")
def power(builder: Builder, call: Call) -> Tensor:
    x, exponent = call.floats(0), call.known(1)
    if exponent is not None and exponent.ndim == 0 and exponent == 2:
        return builder.map(_ARITHMETIC["Mul"], FLOAT, x=x, y=x)
    return builder.map("pow({x}, (float){y})", FLOAT, x=x, y=call.tensor(1))


@operator("Gelu")
def gelu(builder: Builder, call: Call) -> Tensor:
    return builder.map(_GELU[call.attribute("approximate", "none")], FLOAT, x=call.floats(0))


@operator("LeakyRelu")
def leaky_relu(builder: Builder, call: Call) -> Tensor:
    alpha = call.attribute("alpha", 0.01)
    return builder.map("{x} < 0 ? alpha * {x} : {x}", FLOAT, x=call.floats(0), alpha=alpha)


@operator("Clip")
def clip(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    limits = np.finfo(x.dtype) if x.dtype == FLOAT else np.iinfo(x.dtype)
    for position, name, formula in (1, "min", MAXIMUM), (2, "max", MINIMUM):
        default = Tensor.constant(np.array(call.attribute(name, getattr(limits, name)), x.dtype))
        bound = call.tensor(position).reshape(()) if call.has(position) else default
        x = builder.map(formula, x.dtype, x=x, y=bound)
    return x


@operator("Where")
def where(builder: Builder, call: Call) -> Tensor:
    condition, x, y = call.tensors()
    return builder.map("{condition} ? {x} : {y}", x.dtype, condition=condition, x=x, y=y)


@operator("Cast")
def cast(builder: Builder, call: Call) -> Tensor:
    x, dtype = call.tensor(0), ir.DataType(call.attribute("to")).numpy()
    if dtype == x.dtype:
        return x
    return builder.map("{x} != 0" if dtype == BOOL else "{x}", dtype, x=x)


@operator("BatchNormalization")
def batch_normalization(builder: Builder, call: Call) -> Tensor:
    if call.attribute("training_mode") or not call.attribute("spatial", 1):
        raise ConfigError("GPU stages have it only for inference, with one value for each channel")
    x = call.floats(0)
    channels = x.shape[1] if x.rank > 1 else 1
    statistics = [builder.dense(call.floats(position)) for position in range(1, 5)]
    if any(each.shape != (channels,) for each in statistics):
        raise ValueError(f"its weights are not for the {channels} channels of {list(x.shape)}")
    scale, bias, mean, variance = (t.reshape((channels, *[1] * (x.rank - 2))) for t in statistics)
    return builder.map(
        "({x} - {mean}) / sqrt({variance} + epsilon) * {scale} + {bias}",
        FLOAT,
        x=x,
        scale=scale,
        bias=bias,
        mean=mean,
        variance=variance,
        epsilon=call.attribute("epsilon", 1e-5),
    )
