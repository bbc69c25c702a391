"""The text of a group's maps, for the kernel around it to place.

That kernel sets `first` to a number of the group's domain and runs `locate`. It may then work on
the numbers `first + at` of the same run, with the head's result for each in `value`.
"""

from collections.abc import Iterable

from stageline.pipeline.kernels.codegen.source import C_TYPES, function, store
from stageline.pipeline.kernels.fusion import Group
from stageline.pipeline.kernels.steps import Argument, Map, Operand, Reduce
from stageline.pipeline.kernels.tensor import Tensor


class Body:
    """The C text of a group's maps, and the arguments that it needs."""

    def __init__(self, group: Group, stored: Iterable[Tensor], prefix: str = "m") -> None:
        """Every name that it declares starts with `prefix`."""
        self.nodes = [step.node for step in group.steps]
        self.arguments: dict[str, Argument] = {}
        self.functions: dict[str, None] = {}
        self._prefix = prefix
        self._locating: list[str] = []
        self._addresses: dict[Tensor, tuple[str, str]] = {}
        self._names = {value: f"{prefix}v{i}" for i, value in enumerate(group.values)}
        if group.head:
            self._names[group.values[0]] = "value"
        self._maps = {step.out: step for step in group.maps}
        self._operands = {step.out: [*map(self._read, step.operands)] for step in group.maps}
        self._calls = {step.out: self._function(step) for step in group.maps}
        self._stores = {x: store(x.dtype, *self._address(x), self._names[x]) for x in stored}

    @property
    def locate(self) -> str:
        return "\n".join(self._locating)

    def name(self, value: Tensor) -> str:
        return self._names[value]

    def compute(self, wanted: Iterable[Operand]) -> str:
        """Declare these values, and those that they need. Reductions are taken to be done."""
        needed, lines = set(wanted), []
        for out, step in reversed(self._maps.items()):
            if out in needed and not isinstance(step, Reduce):
                needed.update(step.operands)
                call = f"{self._calls[out]}({', '.join(self._operands[out])})"
                lines.append(f"const {C_TYPES[out.dtype]} {self._names[out]} = {call};")
        return "\n".join(reversed(lines))

    def finish(self, values: Iterable[Tensor] | None = None) -> str:
        """Compute and store these values, or all that are stored."""
        values = list(self._stores if values is None else values)
        return "\n".join([self.compute(values), *(self._stores[value] for value in values)])

    def reduction(self, step: Reduce) -> tuple[str, str, str]:
        """The function that folds, the value to start from, and the element at `at`."""
        start, element = self._operands[step.out]
        return self._calls[step.out], start, element

    def _function(self, step: Map) -> str:
        types = tuple(operand.dtype for operand in step.operands)
        name, text = function(step.formula, types, step.out.dtype)
        self.functions[text] = None
        return name

    def _read(self, operand: Operand) -> str:
        if not isinstance(operand, Tensor):
            return self._argument(operand)
        return self._names.get(operand) or "{}({})".format(*self._address(operand))

    def _address(self, x: Tensor) -> tuple[str, str]:
        """Strides of 0 and 1 along the run are spelt out, so that the compiler can use them."""
        if x not in self._addresses:
            name, step = self._argument(x), x.strides[-1]
            times = {0: " * 0", 1: ""}.get(step)
            times = f" * {self._argument(step)}" if times is None else times
            rest, terms = "first", []
            for axis in reversed(range(x.rank)):
                size = self._argument(x.shape[axis]) if axis else ""
                position = f"{rest} % {size}" if axis else rest
                if axis == x.rank - 1:
                    terms.append(position + times)
                elif x.strides[axis]:
                    terms.append(f"{position} * {self._argument(x.strides[axis])}")
                rest = f"{rest} / {size}"
            self._locating.append(f"const int {name}_first = {' + '.join(terms)};")
            self._addresses[x] = name, f"{name}_first + at{times}"
        return self._addresses[x]

    def _argument(self, value: Argument) -> str:
        name = f"{self._prefix}{len(self.arguments)}"
        self.arguments[name] = value
        return name
