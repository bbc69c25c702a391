"""The one place that imports `onnx_ir`.

That library imports SymPy for arithmetic on dimensions, which Stageline never asks of it, and SymPy
takes longer to import than NumPy, ONNX and ONNX Runtime together. So it waits for its first use.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

__all__ = ["OPSET", "ir"]

OPSET = 17  # for standard nodes that are added to a model which has none


class _DeferredSympy(ModuleType):
    """A proxy for SymPy, which imports it at the first use."""

    def __getattr__(self, name: str) -> Any:
        if name in ("Max", "Min", "Mod", "floor", "sqrt"):  # onnx_ir tabulates these at import
            return partial(self._call, name)
        return getattr(self._load(), name)

    def _call(self, name: str, *arguments: object) -> Any:
        return getattr(self._load(), name)(*arguments)

    def _load(self) -> ModuleType:
        self.withdraw()
        return import_module("sympy")

    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]


_proxy = _DeferredSympy("sympy")
sys.modules.setdefault("sympy", _proxy)
try:
    import onnx_ir as ir
    import onnx_ir.passes.common  # noqa: F401
finally:
    _proxy.withdraw()
