"""The operators that GPU stages run. Each module adds its own to `OPERATORS`."""

from importlib import import_module
from pkgutil import iter_modules

from stageline.pipeline.kernels.operators.operator import OPERATORS, Call, NodeContext, Operator

__all__ = ["OPERATORS", "Call", "NodeContext", "Operator"]

for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
