"""The nodes that never reach the device, as they are arithmetic on shapes."""

import math
from collections.abc import Mapping

import numpy as np

from stageline.common.arrays import CODES, Array
from stageline.pipeline.core.ort import OrtSession, explain
from stageline.pipeline.graph.extract import isolate
from stageline.pipeline.graph.graph import MEASURING, reads, writes
from stageline.pipeline.graph.guards.session import open_guarded
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.operators import NodeContext
from stageline.pipeline.kernels.tensor import Tensor


class HostEvaluator:
    """An evaluator of single nodes, in ONNX Runtime."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._alike: dict[bytes, OrtSession] = {}  # nodes that are alike share a session
        self._sessions: dict[ir.Node, OrtSession] = {}

    def evaluate(
        self, context: NodeContext, tensors: Mapping[ir.Value, Tensor]
    ) -> dict[ir.Value, Tensor]:
        arrays = zip(writes(context.node), self._arrays(context, tensors), strict=True)
        return {value: Tensor.constant(array) for value, array in arrays}

    def _arrays(self, context: NodeContext, tensors: Mapping[ir.Value, Tensor]) -> list[Array]:
        node = context.node
        if node.op_type in MEASURING:
            start, end = context.attribute("start"), context.attribute("end")
            shape = tensors[context.input(0)].shape[start:end]
            return [np.array(math.prod(shape) if node.op_type == "Size" else shape, np.int64)]
        if node not in self._sessions:
            alone = self._isolate(context)
            if alone not in self._alike:
                self._alike[alone] = open_guarded(alone, optimize=False)
            self._sessions[node] = self._alike[alone]
        feeds = {f"@x{i}": tensors[value].values() for i, value in enumerate(reads(node))}
        try:
            arrays: list[Array] = self._sessions[node].run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ValueError(explain(error)) from error
        return arrays

    def _isolate(self, context: NodeContext) -> bytes:
        model = isolate(self._model, context.node)
        for value, copy in zip(reads(context.node), model.graph.inputs, strict=True):
            copy.dtype = ir.DataType(CODES[context.types[value]])
        return ir.to_proto(model).SerializeToString()
