"""LSTM and GRU, unrolled: each step in time is a product with the state, and maps on its gates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import DType, Shape
from stageline.pipeline.kernels.builder import COPY, Builder
from stageline.pipeline.kernels.operators.indexing import within
from stageline.pipeline.kernels.operators.operator import Call, Limits, NodeContext, operator
from stageline.pipeline.kernels.operators.products import product
from stageline.pipeline.kernels.tensor import FLOAT, Tensor

_ZERO = Tensor.constant(np.zeros((), FLOAT))
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}


def _has_other_activations(context: NodeContext) -> bool:
    given = [name.lower() for name in context.attribute("activations", [])]
    return given not in (_ACTIVATIONS[context.node.op_type] * times for times in range(3))


_LIMITS: Limits = {
    "with other activations than the default": _has_other_activations,
    "with `clip`, `input_forget` or `layout`": lambda context: (
        "clip" in context.attributes or any(map(context.attribute, ["input_forget", "layout"]))
    ),
}


class _Weights(NamedTuple):
    """What one direction applies to its state. The gates lie side by side in the last axis."""

    matrix: Tensor
    bias: Tensor
    peepholes: Tensor


# From the input's share in the gates, and a state, to the next state. Its first part is the output.
Cell = Callable[[Builder, _Weights, Tensor, Sequence[Tensor]], list[Tensor]]


@operator("LSTM", limits=_LIMITS)
def lstm(builder: Builder, call: Call) -> list[Tensor]:
    return _unroll(builder, call, _lstm_cell, gates=4, states=2)


@operator("GRU", limits=_LIMITS)
def gru(builder: Builder, call: Call) -> list[Tensor]:
    cell = partial(_gru_cell, linear_first=call.attribute("linear_before_reset"))
    return _unroll(builder, call, cell, gates=3, states=1)


def _lstm_cell(
    builder: Builder, weights: _Weights, given: Tensor, state: Sequence[Tensor]
) -> list[Tensor]:
    hidden, cell = state
    own = product(builder, hidden, weights.matrix)
    gates = builder.map("x + bias + y", FLOAT, x=own, bias=weights.bias, y=given)
    (i, o, f, new), (peep_i, peep_o, peep_f) = _split(gates, 4), _split(weights.peepholes, 3)
    formula = f"{_sigmoid('f + peep_f * c')} * c + {_sigmoid('i + peep_i * c')} * tanh(x)"
    cell = builder.map(formula, FLOAT, c=cell, x=new, i=i, f=f, peep_i=peep_i, peep_f=peep_f)
    hidden = builder.map(f"{_sigmoid('o + peep * c')} * tanh(c)", FLOAT, c=cell, o=o, peep=peep_o)
    return [hidden, cell]


def _gru_cell(
    builder: Builder, weights: _Weights, given: Tensor, state: Sequence[Tensor], linear_first: bool
) -> list[Tensor]:
    (hidden,), size = state, state[0].shape[1]

    def linear(x: Tensor, gates: range) -> list[Tensor]:
        columns = range(gates.start * size, gates.stop * size)
        out = product(builder, x, weights.matrix.select(1, columns))
        out = builder.map("x + y", FLOAT, x=out, y=weights.bias.select(0, columns))
        return _split(out, len(gates))

    given_z, given_r, given_new = _split(given, 3)
    z, r, *new = linear(hidden, range(3 if linear_first else 2))
    gated = new[0] if linear_first else hidden
    reset = builder.map(f"{_sigmoid('r + y')} * x", FLOAT, x=gated, r=r, y=given_r)
    (own,) = [reset] if linear_first else linear(reset, range(2, 3))
    formula = f"const float kept = {_sigmoid('z + y')}; return (1 - kept) * tanh(x + w) + kept * h;"
    return [builder.map(formula, FLOAT, x=own, w=given_new, z=z, y=given_z, h=hidden)]


def _unroll(builder: Builder, call: Call, cell: Cell, gates: int, states: int) -> list[Tensor]:
    """The output of each step, and then the parts of the last state."""
    x, direction = call.tensor(0), call.attribute("direction", "forward")
    if x.rank != 3 or not x.shape[0]:
        raise ValueError(f"{list(x.shape)} is not a sequence of one or more batches")
    (steps, batch, width), size = x.shape, call.attribute("hidden_size")
    ways, columns = 2 if direction == "bidirectional" else 1, gates * size
    lengths = None
    if call.has(4):
        lengths = _shaped(call, 4, (batch,)).unsqueeze(1)
        lengths = within(builder, call, lengths, range(steps + 1), "a sequence's length")

    out = Tensor.empty(FLOAT, (steps, ways, batch, size))
    finals = [Tensor.empty(FLOAT, (ways, batch, size)) for _ in range(states)]
    for way in range(ways):
        matrix, recurrent, biases, peepholes, *state = (
            _at(_shaped(call, position, (ways, *shape)), way)
            for position, shape in [
                (1, (columns, width)),
                (2, (columns, size)),
                (3, (2 * columns,)),
                (7, (3 * size,)),
                *((5 + i, (batch, size)) for i in range(states)),
            ]
        )
        bias, own_bias = _split(biases, 2)
        weights = _Weights(recurrent.permute((1, 0)), own_bias, peepholes)
        given = builder.map("x + y", FLOAT, x=product(builder, x, matrix.permute((1, 0))), y=bias)
        for step in range(steps)[:: -1 if way or direction == "reverse" else 1]:
            new = cell(builder, weights, _at(given, step), state)
            _choose(builder, _at(_at(out, step), way), step, lengths, new[0], _ZERO)
            state = [
                _choose(builder, FLOAT, step, lengths, *pair) if lengths else pair[0]
                for pair in zip(new, state, strict=True)
            ]
        for final, last in zip(finals, state, strict=True):
            _choose(builder, _at(final, way), 0, lengths, last, _ZERO)
    return [out, *finals]


def _choose(
    builder: Builder, into: Tensor | DType, step: int, lengths: Tensor | None, x: Tensor, y: Tensor
) -> Tensor:
    """x in the rows whose sequence has this step, and y in the others."""
    if lengths is None:
        return builder.map(COPY.body, into, x=x)
    return builder.map("t < length ? x : y", into, x=x, y=y, t=np.int32(step), length=lengths)


def _shaped(call: Call, position: int, shape: Shape) -> Tensor:
    """An input, or zeros if it is left out."""
    if not call.has(position):
        return _ZERO.broadcast(shape)
    if (x := call.tensor(position)).shape != shape:
        name = call.input(position).name
        raise ValueError(f"{name!r} has the shape {list(x.shape)}, and not {list(shape)}")
    return x


def _at(x: Tensor, index: int) -> Tensor:
    return x.select(0, range(index, index + 1)).permute(range(1, x.rank))


def _split(x: Tensor, parts: int) -> list[Tensor]:
    size = x.shape[-1] // parts
    return [x.select(x.rank - 1, range(i * size, (i + 1) * size)) for i in range(parts)]


def _sigmoid(x: str) -> str:
    return f"(1.0f / (1.0f + exp(-({x}))))"
