"""From some nodes of a graph and the shapes of their inputs to a `Program`.

Each node is one of three kinds:

    constant   It depends only on weights, and is evaluated when the stage loads.
    host       It depends only on shapes and weights, and is evaluated when a program is made.
               One that only rearranges makes a view, so that programs go on sharing a weight.
    device     All others. They become launches.

An input that gives a node a shape, an axis or a bound *steers*: its values are part of a program's
key. So are those of an input that is an earlier stage's arithmetic on shapes.
"""

from collections.abc import Hashable, Mapping, Sequence

from stageline.common.arrays import Array, DType
from stageline.pipeline.graph.graph import Graph, all_reads, display_name, label, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels import arena
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.cache import DeviceCache
from stageline.pipeline.kernels.codegen.emit import emit
from stageline.pipeline.kernels.constants import fold_batch_norms
from stageline.pipeline.kernels.fusion import fuse
from stageline.pipeline.kernels.host import HostEvaluator
from stageline.pipeline.kernels.operators import Call, NodeContext, Operator
from stageline.pipeline.kernels.operators.movement import VIEWS
from stageline.pipeline.kernels.program import Program, Target
from stageline.pipeline.kernels.support import built_in, obstacle
from stageline.pipeline.kernels.tensor import Tensor


class Lowering:
    """The compiler of one segment, which makes a program for each set of shapes."""

    def __init__(
        self,
        graph: Graph,
        operators: Mapping[ir.Node, Operator | None],
        ends: tuple[Sequence[ir.Value], Sequence[ir.Value]],
        types: Mapping[ir.Value, DType],
        constants: Mapping[ir.Value, Tensor],
        cache: DeviceCache | None = None,
    ) -> None:
        """`operators` has the nodes in running order, each host node with None."""
        self._operators, self._types, self._cache = dict(operators), types, cache
        self._inputs, self._outputs = ends
        self._opset = graph.opset
        self._host = HostEvaluator(graph.model)
        self._constants = {v: constants[v] for v in all_reads(operators) if v in constants}
        ours = [
            node for node, operator in operators.items() if operator and built_in(node) is operator
        ]
        fold_batch_norms(dict.fromkeys(ours), self._constants)
        self._operators |= {node: built_in(node) for node in ours}
        self._operators |= {node: built_in(node) for node in operators if self._is_view(node)}
        self._steering = {*graph.shapes, *(v for n, op in operators.items() for v in steers(n, op))}

    def key(self, inputs: Sequence[Array]) -> Hashable:
        """Inputs with the same key are computed by the same program."""
        return tuple(
            (array.shape, array.tobytes() if value in self._steering else None)
            for value, array in zip(self._inputs, inputs, strict=True)
        )

    def lower(self, arrays: Sequence[Array], target: Target) -> Program:
        builder, tensors = Builder(target.half, target.serial), dict(self._constants)
        inputs = [Tensor.empty(array.dtype, array.shape) for array in arrays]
        for value, tensor, array in zip(self._inputs, inputs, arrays, strict=True):
            tensors[value] = Tensor.constant(array.copy()) if value in self._steering else tensor

        for node, operator in self._operators.items():
            builder.node = display_name(node)
            try:
                self._add(builder, node, operator, tensors)
            except (ValueError, IndexError) as error:
                raise ValueError(f"{label(node)}: {error}") from error

        outputs = [builder.dense(tensors[value]) for value in self._outputs]
        outputs += [builder.fault] if builder.faults else []
        launches = emit(fuse(builder.steps, outputs), outputs, target)
        return arena.place(launches, inputs, outputs, builder.faults)

    def _add(
        self,
        builder: Builder,
        node: ir.Node,
        operator: Operator | None,
        tensors: dict[ir.Value, Tensor],
    ) -> None:
        """A past is read as late as can be, and a present kept as early, so that neither lasts."""
        cache, call = self._cache, Call(node, self._opset, self._types, tensors)
        if cache:
            unread = (value for value in reads(node) if value not in tensors)
            tensors |= {past: cache.read(builder, past, tensors) for past in unread}
        tensors |= operator.apply(builder, call) if operator else self._host.evaluate(call, tensors)
        if cache:
            for present in (value for value in writes(node) if value in cache.presents):
                cache.keep(builder, present, tensors)

    def _is_view(self, node: ir.Node) -> bool:
        if self._operators[node] or node.op_type not in VIEWS:
            return False
        return not obstacle(NodeContext(node, self._opset, self._types), built_in(node))


def steers(node: ir.Node, operator: Operator | None) -> list[ir.Value]:
    """The inputs whose values the host has to know."""
    on_host = operator.on_host if operator else ()
    return [value for i, value in enumerate(node.inputs) if i in on_host and value is not None]
