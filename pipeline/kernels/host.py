"""The nodes that never reach the device: constants, and arithmetic on shapes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from stageline.pipeline.ort import Session, open_session
from stageline.proto.arrays import CODES, Array, Shape

MEASURING = ("Shape", "Size")  # these read their input's shape, not its values


def measure(node: ir.Node, shape: Shape) -> Array:
    if node.op_type == "Size":
        return np.array(math.prod(shape), np.int64)
    start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
    return np.array(shape[start:end], np.int64)


class Folder:
    """Evaluates single nodes in ONNX Runtime. Nodes that are alike share a session."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._alike: dict[bytes, Session] = {}
        self._sessions: dict[ir.Node, Session] = {}

    def evaluate(self, node: ir.Node, known: Mapping[ir.Value, Array]) -> dict[ir.Value, Array]:
        constant = ir.convenience.get_const_tensor(node.outputs[0])
        if constant is not None:
            return {node.outputs[0]: constant.numpy()}
        inputs = [None if value is None else known[value] for value in node.inputs]
        if node not in self._sessions:
            alone = self._isolate(node, inputs)
            if alone not in self._alike:
                self._alike[alone] = open_session(alone, optimize=False)
            self._sessions[node] = self._alike[alone]
        feeds = {f"x{i}": array for i, array in enumerate(inputs) if array is not None}
        outputs = [value for value in node.outputs if value.name]
        return dict(zip(outputs, self._sessions[node].run(None, feeds), strict=True))

    def _isolate(self, node: ir.Node, arrays: Sequence[Array | None]) -> bytes:
        """A model of just this node, with nothing in it that tells the node from its like."""
        inputs = [
            None if array is None else ir.val(f"x{i}", ir.DataType(CODES[array.dtype]))
            for i, array in enumerate(arrays)
        ]
        outputs = [ir.Value(name=value.name and f"y{i}") for i, value in enumerate(node.outputs)]
        copy = ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=outputs)
        graph = ir.Graph(
            [value for value in inputs if value is not None],
            [value for value in outputs if value.name],
            nodes=[copy],
            opset_imports=self._model.opset_imports,
            name="fold",
        )
        return ir.to_proto(ir.Model(graph, ir_version=self._model.ir_version)).SerializeToString()
