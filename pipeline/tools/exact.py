"""A slow second opinion on a model, for where ONNX Runtime itself is inexact.

Each node runs alone, so no fusion rounds its inputs to integers. Functions that ONNX Runtime
approximates, and long sums, are computed in float64 and rounded once. Integer products do not
saturate.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from stageline.common.arrays import CODES, Array
from stageline.pipeline.core.ort import open_session
from stageline.pipeline.core.plan import Part, Placement, Plan, UserOperator
from stageline.pipeline.graph.extract import isolate
from stageline.pipeline.graph.functions import inline_functions
from stageline.pipeline.graph.graph import find_operator, name_of, needed_for, reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.reader import read_model
from stageline.pipeline.graph.split import save
from stageline.pipeline.kernels.definition import defined_in
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.tasks import Arrays
from stageline.pipeline.stages.userfile import import_file

_IN_FLOAT64 = frozenset(
    {"Celu", "Elu", "Erf", "Exp", "Gelu", "Log", "Mish", "Selu", "Sigmoid", "Softplus", "Tanh"}
    | {"Conv", "CumSum", "Einsum", "Gemm", "GlobalAveragePool", "MatMul"}
    | {"ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
    | {"InstanceNormalization", "LayerNormalization"}
)

# With AVX2 and no VNNI, these add pairs of uint8 times int8 in 16 bits, and saturate. If asked, the
# optimizer makes their weights uint8.
_SATURATING = {"MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul"}
_UNSIGNED_WEIGHTS = {"session.x64quantprecision": "1"}
_ROUNDING = "accuracy_level"  # it lets MatMulNBits round its activations, which no GPU stage does


def unrounded_on_gpus(whole: Plan, plan: Plan, folder: Path) -> Plan:
    """The reference `whole`, with exact activations in the products that `plan` has on GPUs."""
    parts = (s.part for s in plan.stages if any(r.device.backend.is_gpu for r in s.replicas))
    graphs = (read_model(Path(part.path)).graph for part in parts)
    weights = {
        n.inputs[1].name for g in graphs for n in g if _ROUNDING in n.attributes and n.inputs[1]
    }
    stages = list(whole.stages)
    for i, stage in enumerate(stages if weights else ()):
        model = read_model(Path(stage.part.path))
        for node in model.graph.all_nodes():
            if weights.intersection(value.name for value in reads(node)):
                node.attributes.pop(_ROUNDING, None)
        save(model, path := folder / f"unrounded{i}.onnx")
        stages[i] = replace(stage, part=replace(stage.part, path=str(path)))
    return replace(whole, stages=tuple(stages))


def run(part: Part, placement: Placement, feeds: Mapping[str, Array]) -> tuple[Arrays, Arrays]:
    """A `ProbeProcess` calls this in place of `tasks.run`."""
    if part.function:
        return tasks.run(part, placement, feeds)
    model = read_model(Path(part.path))
    inline_functions(model, part.ops)
    graph = model.graph
    graph.sort()
    arrays = {value: feeds[name_of(value)] for value in graph.inputs if value.name in feeds}

    def array_of(value: ir.Value) -> Array:
        return arrays[value] if value.const_value is None else value.const_value.numpy()

    for node in filter(needed_for(graph.outputs).__contains__, graph):
        results = _evaluate(model, node, list(map(array_of, reads(node))), part.ops)
        arrays.update(zip(writes(node), results, strict=True))
    outputs = {name_of(value): array_of(value) for value in graph.outputs}
    return outputs, outputs


def _evaluate(
    model: ir.Model, node: ir.Node, inputs: Sequence[Array], ops: Collection[UserOperator]
) -> list[Array]:
    if operator := find_operator(node, ops):
        definitions = defined_in(vars(import_file(operator.path)))
        own = next(d for d in definitions if (d.domain, d.name) == (node.domain, node.op_type))
        arguments = [inputs[reads(node).index(value)].copy() for value in node.inputs if value]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        dtype = inputs[0].dtype if operator.returns is None else operator.returns
        return [own.evaluate(arguments, attributes, dtype)]
    if node.op_type in _IN_FLOAT64 and not node.domain and inputs[0].dtype.kind == "f":
        wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in inputs]
        alone, feeds = _with_inputs(model, node, wide, fed=len(wide))
        with suppress(Exception), np.errstate(all="ignore"):  # ONNX's evaluator has gaps
            results = ReferenceEvaluator(ir.to_proto(alone)).run(None, feeds)
            return [np.asarray(each, inputs[0].dtype) for each in results]
    saturates = node.op_type in _SATURATING
    alone, feeds = _with_inputs(model, node, inputs, fed=1 if saturates else len(inputs))
    proto = ir.to_proto(alone).SerializeToString()
    session = open_session(proto, optimize=saturates, entries=_UNSIGNED_WEIGHTS)
    return list(session.run(None, feeds))


def _with_inputs(
    model: ir.Model, node: ir.Node, inputs: Sequence[Array], fed: int
) -> tuple[ir.Model, Arrays]:
    """The node's model and its feeds. Inputs past the first `fed` become weights, as do int4s."""
    alone, feeds = isolate(model, node), {}
    for i, (value, array) in enumerate(zip(list(alone.graph.inputs), inputs, strict=True)):
        if i < fed and array.dtype in CODES:
            value.dtype, feeds[name_of(value)] = ir.DataType(CODES[array.dtype]), array
        else:
            alone.graph.inputs.remove(value)
            value.const_value = ir.Tensor(array, name=value.name)
            alone.graph.register_initializer(value)
    return alone, feeds
