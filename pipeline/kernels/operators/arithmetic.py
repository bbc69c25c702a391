"""Operators that work element by element, but whose formula depends on their node."""

from functools import reduce

import numpy as np

from stageline.pipeline.graph.graph import label, may_train
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.operators.elementwise import to_int64
from stageline.pipeline.kernels.operators.indexing import take
from stageline.pipeline.kernels.operators.operator import (
    FLOATS_ONLY,
    Call,
    along,
    axis_of,
    operator,
)
from stageline.pipeline.kernels.steps import Operand
from stageline.pipeline.kernels.tensor import BOOL, FLOAT, HALF, LONG, Tensor

MAXIMUM = "x > y || x != x ? x : y"
MINIMUM = "x < y || x != x ? x : y"

_VARIADIC = {"Max": MAXIMUM, "Min": MINIMUM, "Sum": "x + y", "Mean": "x + y"}
GELU = {
    "none": "0.5f * x * (1.0f + erf(x * 0.70710678f))",
    "tanh": "0.5f * x * (1.0f + tanh(0.79788456f * (x + 0.044715f * x * x * x)))",
}
# A CPU traps on dividing by 0, and the lowest integer by -1.
_QUOTIENT = "y == 0 ? 0 : y < 0 && y == -1 ? 0 - (u64)x : x / y"
_REMAINDER = "(y == 0 || (y < 0 && y == -1) ? 0 : x % y)"
_INTEGER_POWER = """
u64 result = 1, factor = x;
for (u64 left = y < 0 ? 0 - (u64)y : y; left; left /= 2, factor *= factor)
    if (left % 2) result *= factor;
return y >= 0 || x == 1 || x == -1 ? result : 0;"""


@operator(*_VARIADIC)
def variadic(builder: Builder, call: Call) -> Tensor:
    formula, tensors = _VARIADIC[call.node.op_type], call.tensors()
    out = reduce(lambda x, y: builder.map(formula, x.dtype, x=x, y=y), tensors)
    if call.node.op_type == "Mean":
        return builder.map("x / y", out.dtype, x=out, y=float(len(tensors)))
    return out


@operator("Div")
def divide(builder: Builder, call: Call) -> Tensor:
    x, y = call.tensors()
    if x.dtype.kind == "f":
        return builder.map("x / y", x.dtype, x=x, y=y)
    return builder.map(_QUOTIENT, x.dtype, x=x, y=_divisor(builder, call))


@operator(
    "Mod",
    limits={"for floats without `fmod`": lambda c: c.dtype.kind == "f" and not c.attribute("fmod")},
)
def modulo(builder: Builder, call: Call) -> Tensor:
    x, y = call.tensors()
    if x.dtype.kind == "f":
        return builder.map("fmod(x, y)", x.dtype, x=x, y=y)
    y = _divisor(builder, call)
    rest = builder.map(_REMAINDER, x.dtype, x=x, y=y)
    if call.attribute("fmod"):
        return rest
    return builder.map("x && (x < 0) != (y < 0) ? x + y : x", x.dtype, x=rest, y=y)


def _divisor(builder: Builder, call: Call) -> Tensor:
    """An integer 0 among its values fails the request."""
    y, known = call.tensor(1), call.known(1)
    if known is not None and known.all():
        return y
    return builder.produce(
        Tensor.empty(y.dtype, y.shape),
        1,
        "if (!y(first)) fault[0] = fault_code;",
        "y(first)",
        y=builder.dense(y),
        **builder.fault_code(f"{label(call.node)}: integer division by zero"),
    )


@operator(
    "Pow",
    limits={
        "for an integer to a float power": lambda context: (
            context.dtype.kind != "f" and context.types[context.input(1)].kind == "f"
        )
    },
)
def power(builder: Builder, call: Call) -> Tensor:
    (x, y), known = call.tensors(), call.known(1)
    if known is not None and known.size == 1 and known.item() in (2, 3):
        first = "x" if x.dtype.kind == "f" else "(u64)x"
        return builder.map(first + " * x" * (int(known.item()) - 1), x.dtype, x=x, y=y)
    formula = "pow(x, (float)y)" if x.dtype.kind == "f" else _INTEGER_POWER
    return builder.map(formula, x.dtype, x=x, y=y)


@operator("Gelu")
def gelu(builder: Builder, call: Call) -> Tensor:
    return builder.map(GELU[call.attribute("approximate", "none")], call.dtype, x=call.tensor(0))


@operator("Clip")
def clip(builder: Builder, call: Call) -> Tensor:
    x = call.tensor(0)
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    # A bound that is NaN bounds nothing.
    for position, name, formula in (1, "min", "x < y ? y : x"), (2, "max", "x > y ? y : x"):
        bound: Operand = x.dtype.type(call.attribute(name, getattr(limits, name)))
        if call.has(position):
            if call.tensor(position).size != 1:
                raise ValueError(f"its {name} is not a single number")
            bound = call.tensor(position).reshape(())
        x = builder.map(formula, x.dtype, x=x, y=bound)
    return x


@operator("Cast", "CastLike")
def cast(builder: Builder, call: Call) -> Tensor:
    x, dtype = call.tensor(0), call.dtype
    if dtype == x.dtype:
        return x
    if dtype == LONG:
        return to_int64(builder, x)
    if dtype == HALF:  # a fused value would otherwise keep its precision
        return builder.map("round_to_half(x)", dtype, x=x)
    # Through the widest integer, a float that is out of range wraps around as it does on the CPU.
    wraps = x.dtype.kind == "f" and dtype != BOOL and dtype.kind != "f" and dtype.itemsize < 4
    return builder.map("(i64)x" if wraps else "x", dtype, x=x)


@operator("DequantizeLinear")
def dequantize(builder: Builder, call: Call) -> Tensor:
    return builder.map("(float)((i64)x - zero) * scale", FLOAT, **_quantization(builder, call))


@operator("QuantizeLinear", limits=FLOATS_ONLY)
def quantize(builder: Builder, call: Call) -> Tensor:
    limits = np.iinfo(call.dtype)
    return builder.map(
        "fmin(fmax(rint(x / scale) + zero, low), high)",
        call.dtype,
        low=float(limits.min),
        high=float(limits.max),
        **_quantization(builder, call),
    )


def _quantization(builder: Builder, call: Call) -> dict[str, Operand]:
    x, block = call.tensor(0), call.attribute("block_size", 0)

    def spread(vector: Tensor) -> Tensor:
        if vector.size == 1:
            return vector.reshape(())
        axis = axis_of(call.attribute("axis", 1), x.rank)
        if not block:
            return along(axis, x.rank, vector, x.shape[axis])
        blocks = -(-x.shape[axis] // block)
        if vector.shape != (*x.shape[:axis], blocks, *x.shape[axis + 1 :]):
            raise ValueError(
                f"{list(vector.shape)} does not fit {list(x.shape)} in blocks of {block}"
            )
        return take(builder, vector, axis, np.arange(x.shape[axis]) // block, vector.dtype.type(0))

    zero = spread(call.tensor(2)) if call.has(2) else np.int32(0)
    return {"x": x, "scale": spread(call.tensor(1)), "zero": zero}


@operator("Trilu", on_host=[1])
def triangle(builder: Builder, call: Call) -> Tensor:
    x, (diagonal,) = call.tensor(0), call.integers(1) or [0]
    if x.rank < 2:
        raise ValueError(f"{list(x.shape)} is not a matrix")
    rows, columns = (Tensor.constant(np.arange(size)) for size in x.shape[-2:])
    return builder.map(
        f"column - row {'>=' if call.attribute('upper', 1) else '<='} diagonal ? x : 0",
        x.dtype,
        x=x,
        row=rows.unsqueeze(1),
        column=columns,
        diagonal=np.int64(diagonal),
    )


@operator("Dropout", limits={"for training": lambda context: may_train(context.node)})
def dropout(builder: Builder, call: Call) -> list[Tensor]:
    x, kept = call.tensor(0), call.opset >= 12  # before that, the CPU's mask is all zeros
    return [x, Tensor.constant(np.array(kept)).broadcast(x.shape)]
