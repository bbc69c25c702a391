"""Checks a caller's arrays against the model's inputs, and casts them where that is safe."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from stageline.common.arrays import (
    ABSENT,
    STRING,
    STRINGS,
    Array,
    Inputs,
    as_arrays,
    is_absent,
    type_name,
    type_of,
)
from stageline.common.errors import InputError, suggest
from stageline.pipeline.core.plan import StagePlan, TensorSpec

if TYPE_CHECKING:
    from stageline.pipeline.graph.ties import Tie


class Signature:
    """A pipeline's inputs, against which requests are checked."""

    def __init__(self, specs: Iterable[TensorSpec], stages: Sequence[StagePlan] = ()) -> None:
        """The models of the `stages` tell which inputs have to agree with each other."""
        self._specs, self._stages = {spec.name: spec for spec in specs}, stages
        self._defaults = {
            name: spec.fallback for name, spec in self._specs.items() if spec.optional
        }
        named = defaultdict(list)
        for i, spec in enumerate(self._specs.values()):
            for axis, size in enumerate(spec.shape or ()):
                if isinstance(size, str):
                    named[size].append((i, axis))
        self._namesakes = [(*first, *other) for first, *rest in named.values() for other in rest]

    def spec(self, name: str) -> TensorSpec:
        if name not in self._specs:
            raise InputError(
                f"the pipeline takes no input {name!r}; {suggest(name, self._specs)} "
                "(unless the `sample` names it, an input with a default is a weight, which "
                "`weights` or `load_params` sets)"
            )
        return self._specs[name]

    def check(self, inputs: Inputs) -> dict[str, Array]:
        """Some of the inputs, in the model's types. They may share the caller's memory."""
        return {name: conform(self.spec(name), a) for name, a in as_arrays(inputs).items()}

    def known(self, inputs: Inputs) -> Inputs:
        return {name: array for name, array in inputs.items() if name in self._specs}

    def check_all(self, inputs: Inputs, unused: Collection[str] = ()) -> list[Array]:
        """All inputs, in the model's order. The `unused` ones need no value, and get none."""
        checked = self._defaults | self.check(inputs)
        if unused:
            checked |= dict.fromkeys(unused, ABSENT)
        if len(checked) < len(self._specs):
            wanted = ", ".join(f"{spec.name!r} ({spec})" for spec in self.missing(checked))
            raise InputError(f"the request has no value for input {wanted}")
        arrays = [checked[name] for name in self._specs]
        for i, axis, j, other_axis in self._namesakes:
            if arrays[i].shape[axis] != arrays[j].shape[other_axis] and _both(arrays, i, j):
                self._refuse_contradictions(arrays)
                break
        return arrays

    def missing(self, given: Collection[str]) -> list[TensorSpec]:
        return [spec for name, spec in self._specs.items() if name not in given]

    def _refuse_contradictions(self, arrays: Sequence[Array]) -> None:
        specs = list(self._specs.values())
        for broadcasts, (i, axis), (j, other_axis), op_type in self._ties:
            sizes = {arrays[i].shape[axis], arrays[j].shape[other_axis]}
            if len(sizes) == 1 or not _both(arrays, i, j):
                continue
            if broadcasts and 1 in sizes:
                return  # the later ties assume that these are equal
            first, second = (
                f"input {specs[k].name!r} ({specs[k]}) has shape {list(arrays[k].shape)}"
                for k in (i, j)
            )
            raise InputError(
                f"{first} and {second}, but the model's {op_type} needs one size for "
                f"{(specs[i].shape or ())[axis]!r} in both"
            )

    @cached_property
    def _ties(self) -> "list[Tie]":
        """Most pipelines never get a request in which one name has two sizes, so this waits."""
        from stageline.pipeline.graph.ties import find_ties  # it brings ONNX in

        try:
            return find_ties(list(self._specs.values()), self._stages)
        except OSError:  # the stages' files are gone, but the stages refuse such a request too
            return []


def _both(arrays: Sequence[Array], i: int, j: int) -> bool:
    return not (is_absent(arrays[i]) or is_absent(arrays[j]))


def conform(spec: TensorSpec, array: Array, role: str = "input") -> Array:
    if not spec.fits(array.shape):
        raise InputError(f"{role} {spec.name!r} must be {spec}, but has shape {list(array.shape)}")
    if (dtype := type_of(array)) == spec.dtype:
        return array
    if spec.dtype in STRINGS and not array.size:  # an empty list has no type to go by
        return array.astype(STRING)

    kinds = {dtype.kind, spec.dtype.kind}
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
            f"{role} {spec.name!r} must be {spec}, but is {type_name(dtype)}; "
            "convert it yourself if that is what you mean"
        )
    if not safe:
        raise InputError(f"{role} {spec.name!r} has values that do not fit in {spec.dtype}")
    return cast
