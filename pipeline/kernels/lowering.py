"""From a stage's graph and the shapes of its inputs to a `Program`.

Each node is one of three kinds, settled when the stage loads:

    constant   It depends only on weights, and is evaluated once.
    host       It depends only on shapes, or it computes a shape, an axis or a bound for another
               node. It is evaluated when a program is made, and is not part of the program.
    device     All others. They become launches.

An input that a host node reads steers shapes, so its values are part of a program's key.
"""

from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from stageline.pipeline.kernels import arena
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.host import MEASURING, Folder, measure
from stageline.pipeline.kernels.operators import OPERATORS, Call, label
from stageline.pipeline.kernels.program import Program, Tensor
from stageline.pipeline.kernels.source import c_type
from stageline.proto.arrays import Array
from stageline.proto.errors import ConfigError

# Beside the operators that have kernels, these can be evaluated on the host.
_FOLDABLE = frozenset(
    {"Constant", "ConstantOfShape", "CumSum", "DequantizeLinear", "Mod", "Range", "ReduceProd"}
    | {"ScatterND", "Tile", "Trilu", *MEASURING}
)


class Lowering:
    def __init__(self, path: str, shapes: Container[str] = ()) -> None:
        """`shapes` names the inputs that are an earlier stage's arithmetic on shapes."""
        self._model = ir.load(path)
        graph = self._graph = self._model.graph
        self._folder = Folder(self._model)
        self._constants: dict[ir.Value, Array] = {
            value: value.const_value.numpy()
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        self._weights: dict[ir.Value, Tensor] = {}  # the constants that launches read
        self._nodes: list[ir.Node] = []
        for node in graph:
            with _about(node):
                if node.domain or (node.op_type not in OPERATORS and node.op_type not in _FOLDABLE):
                    raise ConfigError("GPU stages do not have this operator")
                if all(value in self._constants for value in _reads(node)):
                    self._constants |= self._folder.evaluate(node, self._constants)
                else:
                    self._nodes.append(node)
        self._shapes = {value for value in graph.inputs if value.name in shapes}
        self._host, self._steering = _find_host_nodes(
            self._nodes, {*self._constants, *self._shapes}
        )
        self._steering |= self._shapes
        for node in self._nodes:
            with _about(node):
                self._check(node)

    def key(self, inputs: Sequence[Array]) -> Hashable:
        """Inputs with the same key are computed by the same program."""
        return tuple(
            (array.shape, array.tobytes() if value in self._steering else None)
            for value, array in zip(self._graph.inputs, inputs, strict=True)
        )

    def lower(self, arrays: Sequence[Array]) -> Program:
        builder = Builder()
        given = dict(zip(self._graph.inputs, arrays, strict=True))
        known = self._constants | {v: a.copy() for v, a in given.items() if v in self._steering}
        tensors = {value: Tensor.empty(array.dtype, array.shape) for value, array in given.items()}
        inputs = list(tensors.values())

        def tensor_of(value: ir.Value) -> Tensor:
            home = self._weights if value in self._constants else tensors
            if value not in home:
                home[value] = Tensor.constant(known[value])
            c_type(home[value].dtype)
            return home[value]

        for node in self._nodes:
            with _about(node):
                if node.op_type in MEASURING:
                    (value,) = _reads(node)
                    shape = known[value].shape if value in known else tensors[value].shape
                    known[node.outputs[0]] = measure(node, shape)
                elif node in self._host:
                    known |= self._folder.evaluate(node, known)
                else:
                    builder.node = node.name or ""
                    call = Call(node, self._model.opset_imports[""], tensor_of, known)
                    tensors |= OPERATORS[node.op_type].apply(builder, call)

        outputs = [builder.dense(tensor_of(value)) for value in self._graph.outputs]
        fault = [builder.fault] if builder.faults else []
        offsets, size = arena.place(builder.launches, [*inputs, *fault], [*outputs, *fault])
        return Program(
            launches=builder.launches,
            inputs=inputs,
            outputs=outputs,
            fault=builder.fault if builder.faults else None,
            faults=builder.faults,
            offsets=offsets,
            arena_size=size,
        )

    def _check(self, node: ir.Node) -> None:
        if node not in self._host and node.op_type not in OPERATORS:
            raise ConfigError("GPU stages have this operator only for weights and shapes")
        if node in self._host and node.op_type not in MEASURING:
            for value in set(_reads(node)) - self._shapes:
                if value.is_graph_input() and value.dtype and value.dtype.is_floating_point():
                    # It would run on the CPU and be captured anew for every request.
                    raise ConfigError(f"a shape depends on the values of {value.name!r} through it")


def _find_host_nodes(
    nodes: Sequence[ir.Node], constants: set[ir.Value]
) -> tuple[set[ir.Node], set[ir.Value]]:
    """The host nodes, and every value that one of them or an operator needs on the host."""
    host: set[ir.Node] = set()
    fixed = set(constants)
    for node in nodes:
        if node.op_type in MEASURING or fixed.issuperset(_reads(node)):
            host.add(node)
            fixed.update(node.outputs)

    steering: set[ir.Value] = set()
    for node in reversed(nodes):
        if node.op_type in MEASURING:
            continue
        if not steering.isdisjoint(node.outputs):
            host.add(node)
            steering.update(_reads(node))
        elif node.op_type in OPERATORS:
            operands = OPERATORS[node.op_type].on_host
            steering.update(v for i, v in enumerate(node.inputs) if i in operands and v is not None)
    return host, steering


def _reads(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


@contextmanager
def _about(node: ir.Node) -> Iterator[None]:
    """Say which node an error is about."""
    try:
        yield
    except ConfigError as error:
        remedy = "move the cut with `until`, or put the stage on cpu"
        raise ConfigError(f"cannot run the {label(node)}: {error}; {remedy}") from error
    except (ValueError, IndexError) as error:
        raise ValueError(f"{label(node)}: {error}") from error
