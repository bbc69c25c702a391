"""How an operator is defined, and what it is told about its node.

An operator raises ConfigError for what GPU stages can never do, and ValueError for a request
whose shapes make no sense. It must refuse every shape that would take a kernel out of bounds.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.program import Tensor
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

FLOAT = np.dtype("float32")


@dataclass(frozen=True)
class Call:
    node: ir.Node
    opset: int
    _tensor_of: Callable[[ir.Value], Tensor]
    _known: Mapping[ir.Value, Array]

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def tensor(self, position: int) -> Tensor:
        return self._tensor_of(self._value(position))

    def tensors(self) -> list[Tensor]:
        return [self.tensor(position) for position in range(len(self.node.inputs))]

    def floats(self, position: int) -> Tensor:
        tensor = self.tensor(position)
        if tensor.dtype != FLOAT:
            raise ConfigError(f"GPU stages have it for float32, not for {tensor.dtype}")
        return tensor

    def known(self, position: int) -> Array | None:
        """An input's values, if they are the same in every run of the program."""
        return self._known.get(self._value(position))

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def integers(self, position: int, name: str = "") -> list[int]:
        """An input that is `on_host`, or the attribute that older opsets have in its place."""
        if not self.has(position):
            return list(self.attribute(name, ()))
        return [int(value) for value in self._known[self._value(position)].flat]

    def _value(self, position: int) -> ir.Value:
        value = self.node.inputs[position]
        assert value is not None
        return value


Lower = Callable[[Builder, Call], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Operator:
    lower: Lower
    on_host: Container[int]  # the inputs whose values decide shapes

    def apply(self, builder: Builder, call: Call) -> dict[ir.Value, Tensor]:
        made = self.lower(builder, call)
        tensors = [made] if isinstance(made, Tensor) else made
        for value in call.node.outputs[len(tensors) :]:
            if value.uses() or value.is_graph_output():
                raise ConfigError(f"GPU stages do not compute its extra output {value.name!r}")
        return dict(zip(call.node.outputs, tensors, strict=False))


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, on_host: Container[int] = ()) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        OPERATORS.update(dict.fromkeys(names, Operator(lower, on_host)))
        return lower

    return register


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of {rank} dimensions")
    return axis % rank


def label(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name or node.outputs[0].name!r}"
