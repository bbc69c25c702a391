"""Checks a caller's arrays against the model's inputs, and casts them where that is safe."""

from collections.abc import Collection, Iterable

import numpy as np

from stageline.pipeline.plan import TensorSpec
from stageline.proto.arrays import Array, Inputs, as_arrays, type_name
from stageline.proto.errors import InputError, suggest


class Signature:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}

    def spec(self, name: str) -> TensorSpec:
        if name not in self._specs:
            raise InputError(f"the model has no input {name!r}; {suggest(name, self._specs)}")
        return self._specs[name]

    def check(self, inputs: Inputs) -> dict[str, Array]:
        """Some of the inputs, in the model's types. They may share the caller's memory."""
        return {name: conform(self.spec(name), a) for name, a in as_arrays(inputs).items()}

    def check_all(self, inputs: Inputs) -> list[Array]:
        return self.order(self.check(inputs))

    def order(self, checked: dict[str, Array]) -> list[Array]:
        """All of the inputs, in the model's order."""
        if missing := self.missing(checked):
            wanted = ", ".join(f"{spec.name!r} ({spec})" for spec in missing)
            raise InputError(f"the request has no value for input {wanted}")
        return [checked[name] for name in self._specs]

    def missing(self, given: Collection[str]) -> list[TensorSpec]:
        return [spec for name, spec in self._specs.items() if name not in given]


def conform(spec: TensorSpec, array: Array, role: str = "input") -> Array:
    if not spec.fits(array.shape):
        raise InputError(f"{role} {spec.name!r} must be {spec}, but has shape {list(array.shape)}")
    if array.dtype == spec.dtype:
        return array

    kinds = {array.dtype.kind, spec.dtype.kind}
    if kinds == {"f"}:
        with np.errstate(over="ignore"):
            cast = array.astype(spec.dtype)
        safe = np.array_equal(np.isfinite(cast), np.isfinite(array))
    elif kinds <= {"i", "u"}:
        cast = array.astype(spec.dtype)
        limits = np.iinfo(spec.dtype)
        safe = not array.size or limits.min <= int(array.min()) <= int(array.max()) <= limits.max
    else:
        raise InputError(
            f"{role} {spec.name!r} must be {spec}, but is {type_name(array.dtype)}; "
            "convert it yourself if that is what you mean"
        )
    if not safe:
        raise InputError(f"{role} {spec.name!r} has values that do not fit in {spec.dtype}")
    return cast
