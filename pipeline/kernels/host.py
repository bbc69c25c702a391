"""The nodes that never reach the device, as they are arithmetic on shapes."""

import math
from collections.abc import Mapping

import numpy as np

from stageline.common.arrays import CODES, Array
from stageline.pipeline.core.ort import OrtSession, explain
from stageline.pipeline.graph.graph import MEASURING, reads, writes
from stageline.pipeline.graph.guards.session import open_guarded
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.operators import OPERATORS, NodeContext
from stageline.pipeline.kernels.tensor import Tensor


class HostEvaluator:
    """Evaluates single nodes: with NumPy if they are defined so, else in ONNX Runtime."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._alike: dict[bytes, OrtSession] = {}  # nodes that are alike share a session
        self._sessions: dict[ir.Node, OrtSession] = {}

    def evaluate(
        self, site: NodeContext, tensors: Mapping[ir.Value, Tensor]
    ) -> dict[ir.Value, Tensor]:
        arrays = zip(writes(site.node), self._arrays(site, tensors), strict=True)
        return {value: Tensor.constant(array) for value, array in arrays}

    def _arrays(self, site: NodeContext, tensors: Mapping[ir.Value, Tensor]) -> list[Array]:
        node = site.node
        if node.op_type in MEASURING:
            shape = tensors[site.input(0)].shape[site.attribute("start") : site.attribute("end")]
            return [np.array(math.prod(shape) if node.op_type == "Size" else shape, np.int64)]
        known = None if node.domain else OPERATORS.get(node.op_type)
        if known and known.definition:
            inputs = [tensors[site.input(i)].values() for i in range(len(node.inputs))]
            return [known.definition.evaluate(inputs, site.attributes, site.dtype)]
        if node not in self._sessions:
            alone = self._isolate(site)
            if alone not in self._alike:
                self._alike[alone] = open_guarded(alone, optimize=False)
            self._sessions[node] = self._alike[alone]
        feeds = {f"@x{i}": tensors[value].values() for i, value in enumerate(reads(node))}
        try:
            arrays: list[Array] = self._sessions[node].run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ValueError(explain(error)) from error
        return arrays

    def _isolate(self, site: NodeContext) -> bytes:
        """A model of just this node, with nothing in it that tells the node from its like."""
        node, opsets = site.node, self._model.opset_imports
        view = ir.GraphView(reads(node), writes(node), nodes=[node], opset_imports=opsets, name="g")
        graph = view.clone()
        graph[0].name = ""
        graph[0].metadata_props.clear()
        for i, (value, copy) in enumerate(zip(reads(node), graph.inputs, strict=True)):
            copy.name, copy.shape, copy.const_value = f"@x{i}", None, None
            copy.dtype = ir.DataType(CODES[site.types[value]])
        for i, copy in enumerate(graph.outputs):
            copy.name = f"@y{i}"
        version = max(self._model.ir_version, 4)
        return ir.to_proto(ir.Model(graph, ir_version=version)).SerializeToString()
