"""How an operator is defined, and what it is told about its node.

Whether a GPU can run a node is settled when the stage loads, by the operator's `limits`. After
that it raises only ValueError, for a request whose shapes make no sense. It must refuse every
shape that would take a kernel out of bounds.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stageline.common.arrays import Array, DType
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.tensor import Tensor


@dataclass(frozen=True)
class NodeContext:
    """What is known of a node before any request."""

    node: ir.Node
    opset: int
    types: Mapping[ir.Value, DType]

    @property
    def dtype(self) -> DType:
        """The type of the first output."""
        return self.types[self.node.outputs[0]]

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: attribute.value for name, attribute in self.node.attributes.items()}

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def input(self, position: int) -> ir.Value:
        value = self.node.inputs[position]
        assert value is not None
        return value

    def gives(self, position: int) -> bool:
        """Whether anything reads this output or a later one."""
        return any(each.uses() or each.is_graph_output() for each in self.node.outputs[position:])


@dataclass(frozen=True)
class Call(NodeContext):
    """A node with its input tensors, for one set of shapes."""

    _tensors: Mapping[ir.Value, Tensor]

    def tensor(self, position: int) -> Tensor:
        return self._tensors[self.input(position)]

    def tensors(self) -> list[Tensor]:
        return [self.tensor(position) for position in range(len(self.node.inputs))]

    def known(self, position: int) -> Array | None:
        """An input's values, if they are the same in every run of the program."""
        constant = self.has(position) and self.tensor(position).is_constant
        return self.tensor(position).values() if constant else None

    def integers(self, position: int, name: str = "") -> list[int]:
        """An input that is `on_host`, or the attribute that older opsets have in its place."""
        if not self.has(position):
            return list(self.attribute(name, ()))
        return [int(value) for value in self.tensor(position).values().flat]


Lower = Callable[[Builder, Call], Tensor | Sequence[Tensor]]
# Each key completes "GPU stages do not have it ...".
Limits = Mapping[str, Callable[[NodeContext], object]]

FLOATS_ONLY: Limits = {"for integers": lambda context: context.types[context.input(0)].kind != "f"}


@dataclass(frozen=True)
class Operator:
    """An operator as GPU stages run it."""

    lower: Lower
    on_host: Container[int] = ()  # the inputs whose values decide shapes
    limits: Limits = field(default_factory=dict)

    def apply(self, builder: Builder, call: Call) -> dict[ir.Value, Tensor]:
        """An operator may compute in a wider type than its outputs have."""
        made = self.lower(builder, call)
        tensors = zip(call.node.outputs, [made] if isinstance(made, Tensor) else made, strict=False)
        return {
            value: x
            if x.dtype == call.types[value] or x.buffer.lasts
            else builder.dense(x, x.order, call.types[value])
            for value, x in tensors
            if value.name
        }


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, on_host: Container[int] = (), limits: Limits | None = None
) -> Callable[[Lower], Lower]:
    """A decorator that adds a function to `OPERATORS` under each of the names."""

    def register(lower: Lower) -> Lower:
        OPERATORS.update(dict.fromkeys(names, Operator(lower, on_host, limits or {})))
        return lower

    return register


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of {rank} dimensions")
    return axis % rank


def along(axis: int, rank: int, vector: Tensor, length: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor that has `length` there."""
    if vector.shape != (length,):
        raise ValueError(f"a weight of shape {list(vector.shape)} does not fit {length} channels")
    return vector.reshape((length, *[1] * (rank - axis - 1)))
