"""How a user defines an elementwise operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stageline.common.arrays import Array, DType


@dataclass(frozen=True)
class Elementwise:
    """A user's operator, in C and in NumPy."""

    domain: str
    name: str
    kernel: str
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # each with its default, or `inspect.Parameter.empty`
    returns: DType | None

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return self.function(*inputs, **attributes)

    def settings(self, given: Mapping[str, Any]) -> dict[str, int | float]:
        """The value of each attribute, for a node that gives these."""
        found = {name: given.get(name, default) for name, default in self.attributes.items()}
        for name, value in found.items():
            if not isinstance(value, int | float):
                raise ValueError(f"it needs a number for the attribute {name!r}")
        floats = (name for name, default in self.attributes.items() if isinstance(default, float))
        return found | {name: float(found[name]) for name in floats}

    def evaluate(self, inputs: Sequence[Array], given: Mapping[str, Any], dtype: DType) -> Array:
        """Run the NumPy version. The result has the type and shape that the kernel's would have."""
        with np.errstate(all="ignore"):
            result = np.asarray(self.function(*inputs, **self.settings(given))).astype(dtype)
        return np.broadcast_to(result, np.broadcast_shapes(*(x.shape for x in inputs)))


def elementwise(
    operator: str, kernel: str, *, returns: DTypeLike | None = None
) -> Callable[[Callable[..., Any]], Elementwise]:
    """Define an operator that computes each element from the same position of its inputs.

        @elementwise("com.example.Swish", "x / (1.0f + exp(-beta * x))")
        def swish(x, *, beta=1.0):
            return x / (1 + np.exp(-beta * x))

    The function is the NumPy version. Its positional parameters are the inputs, which broadcast,
    and its keyword-only ones are the attributes. `kernel` computes one element from the same names,
    in C: an expression, or statements with a `return`. The output has the type of the first input,
    or `returns`.
    """
    domain, _, name = operator.rpartition(".")
    dtype = None if returns is None else np.dtype(returns)

    def define(function: Callable[..., Any]) -> Elementwise:
        found = inspect.signature(function).parameters.values()
        inputs = tuple(each.name for each in found if each.kind < each.VAR_POSITIONAL)
        attributes = {each.name: each.default for each in found if each.kind == each.KEYWORD_ONLY}
        if not inputs or len(inputs) + len(attributes) != len(found):
            raise TypeError(f"{operator} needs an input, and a name for each parameter")
        return Elementwise(domain, name, kernel, function, inputs, attributes, dtype)

    return define


def defined_in(namespace: Mapping[str, object]) -> list[Elementwise]:
    return [each for each in namespace.values() if isinstance(each, Elementwise)]
