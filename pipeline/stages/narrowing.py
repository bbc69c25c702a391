"""Which nodes of a CPU stage run in bfloat16.

OpenVINO holds integers in 32 bits, and gives zeros for an index that is out of range. So it gets
only float32 arithmetic of the common kinds, and the arithmetic on shapes in between.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from stageline.common.arrays import DType
from stageline.pipeline.graph.graph import Graph, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.stages.division import Segment, find_held

# Only these are faster. The others go along with them, so that they can be fused.
PRODUCTS = {"Conv", "Gemm", "MatMul"}
COMPANIONS = {
    *("Add", "Div", "Mul", "Neg", "Pow", "Sqrt", "Sub", "Where"),
    *("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    *("BatchNormalization", "LayerNormalization", "ReduceMean", "Softmax"),
    *("AveragePool", "GlobalAveragePool", "MaxPool"),
    *("Concat", "Flatten", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
}
_ON_SHAPES = {"Cast", "Gather"}


def narrow(
    graph: Graph, segments: Sequence[Segment], types: Mapping[ir.Value, DType]
) -> list[Segment]:
    """The segments, with every run of such nodes around a product taken out of ONNX Runtime's."""
    held = dict(zip(graph.nodes, find_held(graph, types), strict=False))
    narrowed: list[Segment] = []
    for segment in segments:
        if segment.engine != "onnxruntime":
            narrowed.append(segment)
            continue
        for fit, run in groupby(segment.nodes, lambda n: not held[n] and _fits(graph, n, types)):
            nodes = dict.fromkeys(run)
            if fit and any(node.op_type in PRODUCTS for node in nodes):
                narrowed.append(Segment("openvino", nodes))
            elif narrowed and narrowed[-1].engine == "onnxruntime":
                narrowed[-1].nodes |= nodes
            else:
                narrowed.append(Segment("onnxruntime", nodes))
    return narrowed


def _fits(graph: Graph, node: ir.Node, types: Mapping[ir.Value, DType]) -> bool:
    values = [*reads(node), *writes(node)]
    if node.domain or any(types.get(value) not in (np.float32, np.int64, bool) for value in values):
        return False
    if node.op_type in _ON_SHAPES:
        sizes, *indices = reads(node)
        return (
            sizes in graph.shapes
            and types[sizes] == np.int64
            and all(map(graph.is_constant, indices))
        )
    data = (value for value in values if not (value in graph.shapes or graph.is_constant(value)))
    return (
        node.op_type in PRODUCTS | COMPANIONS
        and all(types[value] != np.int64 for value in data)
        and not node.attributes.get_int("ceil_mode", 0)  # the two differ on the last window
    )
