"""Model-local functions, whose nodes only ONNX Runtime can reach unless they are inlined."""

from collections.abc import Collection

from stageline.pipeline.core.plan import UserOperator
from stageline.pipeline.graph.ir import ir


def inline_functions(model: ir.Model, ops: Collection[UserOperator]) -> None:
    """This changes the model. A user's operator takes the place of a function of its name."""
    for operator in ops:
        model.functions.pop((operator.domain, operator.name, ""), None)

    def has_our_opsets(function: ir.Function) -> bool:
        imports = function.opset_imports.items()
        return all(
            model.opset_imports.get(domain, version) == version for domain, version in imports
        )

    if model.functions:
        ir.passes.common.InlinePass(criteria=has_our_opsets)(model)
