"""The operators that users define in the files under `ops`."""

import time
from collections.abc import Sequence

import numpy as np

from stageline.common.arrays import CODES, Array
from stageline.common.errors import ConfigError
from stageline.pipeline.core.ort import explain, onnxruntime
from stageline.pipeline.core.plan import UserOperator
from stageline.pipeline.graph.graph import label, reads, writes
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.definition import Elementwise, defined_in
from stageline.pipeline.kernels.operators import Call, NodeContext, Operator
from stageline.pipeline.kernels.steps import Operand
from stageline.pipeline.kernels.tensor import Tensor
from stageline.pipeline.stages.stage import Outputs, Ran, Upcoming
from stageline.pipeline.stages.userfile import import_file, user_code


def list_operators(paths: Sequence[str]) -> tuple[UserOperator, ...]:
    found: dict[tuple[str, str], tuple[Elementwise, UserOperator]] = {}
    libraries = [_library(path) for path in paths if not path.endswith(".py")]
    for path in (each for each in paths if each.endswith(".py")):
        if not (definitions := defined_in(vars(import_file(path)))):
            raise ConfigError(f"{path} defines no operator; decorate a function with @elementwise")
        for each in definitions:
            if each.returns is not None and each.returns not in CODES:
                raise ConfigError(f"{each.name} in {path} returns {each.returns}, which ONNX lacks")
            own = each, UserOperator(path, each.domain, each.name, each.returns)
            first, where = found.setdefault((each.domain, each.name), own)
            if first.function.__code__ != each.function.__code__ or first.kernel != each.kernel:
                raise ConfigError(f"{each.name} is defined twice, in {where.path} and in {path}")
    return (*libraries, *(operator for _, operator in found.values()))


def _library(path: str) -> UserOperator:
    try:
        onnxruntime.SessionOptions().register_custom_ops_library(path)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        problem = f"{path} is neither a .py file nor a library of operators: {explain(error)}"
        raise ConfigError(problem) from error
    return UserOperator(path, "", "", None)


def definition_for(context: NodeContext, operator: UserOperator) -> Elementwise:
    """Raises ConfigError unless the node and the definition fit."""
    found = defined_in(vars(import_file(operator.path)))
    definition = next(d for d in found if (d.domain, d.name) == (operator.domain, operator.name))
    node = context.node
    try:
        if len(node.inputs) != len(definition.inputs):
            raise ValueError(f"it takes {len(definition.inputs)} input(s), not {len(node.inputs)}")
        if unknown := context.attributes.keys() - definition.attributes.keys():
            raise ValueError(f"it has no keyword-only parameter for the attribute {min(unknown)!r}")
        if not context.types.keys() >= {*reads(node), *writes(node)}:
            raise ValueError("it takes only plain tensors")
        definition.settings(context.attributes)
    except ValueError as error:
        raise ConfigError(f"the {label(node)} does not fit {operator.path}: {error}") from error
    return definition


def gpu_operator(definition: Elementwise) -> Operator:
    def lower(builder: Builder, call: Call) -> Tensor:
        operands: dict[str, Operand] = dict(zip(definition.inputs, call.tensors(), strict=True))
        for name, value in definition.settings(call.attributes).items():
            operands[name] = np.float32(value) if isinstance(value, float) else np.int64(value)
        return builder.map(definition.kernel, call.dtype, **operands)

    return Operator(lower)


class NumpyNode:
    """A segment that is the NumPy version of one node."""

    def __init__(self, context: NodeContext, operator: UserOperator) -> None:
        self._context, self._path = context, operator.path
        self._definition = definition_for(context, operator)
        self._positions = [
            reads(context.node).index(context.input(i)) for i in range(len(context.node.inputs))
        ]

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        """`inputs` are the tensors that the node reads, each once."""
        outputs.write([self._evaluate(inputs)])
        return Ran("replay")

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        started = time.monotonic()
        self._evaluate(inputs)
        return [(self._context.node.name or "", time.monotonic() - started)]

    def close(self) -> None:
        pass

    def _evaluate(self, inputs: Sequence[Array]) -> Array:
        # The function may change its arguments, which others have yet to read.
        arguments = [inputs[position].copy() for position in self._positions]
        with user_code(self._path):
            result = self._definition.evaluate(
                arguments, self._context.attributes, self._context.dtype
            )
        return np.asarray(result, order="C")
