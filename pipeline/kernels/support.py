"""Which nodes a GPU stage can run."""

import onnx

from stageline.pipeline.graph.graph import reads, writes
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.kernels.codegen.source import C_TYPES
from stageline.pipeline.kernels.operators import OPERATORS, NodeContext, Operator

NEWEST_OPSET = 28  # a later one may give an operator an attribute that we would overlook


def built_in(node: ir.Node) -> Operator | None:
    """Operators of other domains than ONNX's own go by DOMAIN.TYPE."""
    return OPERATORS.get(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)


def obstacle(context: NodeContext, operator: Operator | None) -> str | None:
    """Why the node cannot run there, if it cannot."""
    if operator is None:
        return "GPU stages do not have this operator"
    if operator is built_in(context.node) and _is_newer_than_ours(context):
        return f"GPU stages have it as it was up to opset {NEWEST_OPSET}"
    for value in [*reads(context.node), *writes(context.node)]:
        if (dtype := context.types.get(value)) is None or dtype not in C_TYPES:
            return f"GPU stages do not have the type of {value.name!r}, {dtype or 'an unusual one'}"
    limits = (limit for limit, applies in operator.limits.items() if applies(context))
    return next((f"GPU stages do not have it {limit}" for limit in limits), None)


def _is_newer_than_ours(context: NodeContext) -> bool:
    newer = context.opset > NEWEST_OPSET and not context.node.domain
    return (
        newer
        and onnx.defs.get_schema(context.node.op_type, context.opset).since_version > NEWEST_OPSET
    )


def table() -> str:
    """The operators and their limits, as Markdown for the manual."""
    rows: dict[str, list[str]] = {"": []}
    for name, operator in sorted(OPERATORS.items()):
        rows.setdefault("; ".join(operator.limits), []).append(name)
    lines = (f"| {', '.join(names)} | {limits} |" for limits, names in rows.items())
    return "\n".join(["| Operators | But not |", "| --- | --- |", *lines])
