"""What is to be batched, as the checks at the start see it: a pipeline, or one of its stages."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from stageline.common.arrays import ABSENT, Array, is_absent
from stageline.common.errors import ConfigError
from stageline.pipeline.core.fingerprint import SourceFile
from stageline.pipeline.core.memo import remember
from stageline.pipeline.core.plan import Part, Plan, StagePlan, TensorSpec
from stageline.pipeline.graph.signature import Signature

Row = dict[str, Array]  # the inputs that have rows, each with those along its first axis
Run = Callable[[Sequence[Array]], Sequence[Array]]


class Unchecked(ConfigError):
    """The refusal of what has been found neither right nor wrong."""


def unchecked(reason: str) -> ConfigError:
    return Unchecked(
        f"cannot check that rows are independent, as `batching` needs: {reason}; "
        "give a `sample` with real rows"
    )


def dependent(reason: str, remedy: str = "remove `batching`") -> ConfigError:
    return ConfigError(f"`batching` needs rows that are independent, but {reason}; {remedy}")


@dataclass(frozen=True)
class Subject:
    """A Plan with its sample, and the axis of each tensor's rows."""

    plan: Plan
    sample: Mapping[str, Array]
    inputs: Mapping[str, int | None]
    outputs: Mapping[str, int]
    _run: Run

    @classmethod
    def of(
        cls, plan: Plan, sample: Sequence[Array], run: Run, state: Mapping[str, int | None]
    ) -> Self:
        """`state` has the axes of some tensors. Of the others, rows lie along the first.

        An input has them if that axis can vary, and is as long as the others or as the outputs'.
        """
        given = {spec.name: array for spec, array in zip(plan.inputs, sample, strict=True)}
        ordinary = [spec for spec in plan.inputs if spec.name not in state]
        counts = {s.name: len(given[s.name]) for s in ordinary if s.has_rows(given[s.name])}
        outputs = {spec.name: state.get(spec.name) or 0 for spec in plan.outputs}
        if len(set(counts.values())) > 1:
            name, axis = next(iter(outputs.items()))
            rows = run(sample)[0].shape[axis : axis + 1]
            if not (counts := {name: n for name, n in counts.items() if (n,) == rows}):
                raise dependent(f"output {name!r} does not have as many rows as any input")
        inputs = {name: 0 if name in counts else state.get(name) for name in given}
        if all(axis is None for axis in inputs.values()):
            found = f"input {plan.inputs[0].name!r} is {plan.inputs[0]}" if given else "it is alone"
            raise dependent(f"{found}, with no first axis that can vary")
        return cls(plan, given, inputs, outputs, run)

    @cached_property
    def rows(self) -> list[Row]:
        """The first few of the sample."""
        first = {
            name: np.moveaxis(self.sample[name], axis, 0)
            for name, axis in self.inputs.items()
            if axis is not None
        }
        if not (count := min(3, *map(len, first.values()))):
            raise unchecked("the sample brings no rows this far")
        return [{name: array[i : i + 1] for name, array in first.items()} for i in range(count)]

    def alternatives(self) -> Iterator[tuple[str, Self]]:
        """With each optional input left out, and with other values of each that has no rows.

        Such a value may switch code on that the sample does not reach. Each comes with its name.
        """
        with_rows = sum(axis is not None for axis in self.inputs.values())
        for spec in self.plan.inputs:
            array, has_rows = self.sample[spec.name], self.inputs[spec.name] is not None
            others = {} if has_rows else {f"as {v}": np.full_like(array, v) for v in _others(array)}
            if spec.optional and not spec.default and with_rows > has_rows:
                others["left out"] = ABSENT
            for how, value in others.items():
                sample, inputs = {**self.sample, spec.name: value}, {**self.inputs, spec.name: None}
                yield f"{spec.name!r} {how}", replace(self, sample=sample, inputs=inputs)

    def whole(self, *rows: Row) -> list[Array]:
        """The inputs of a batch."""
        return [
            self.sample[name]
            if axis is None
            else np.moveaxis(np.concatenate([row[name] for row in rows]), 0, axis)
            for name, axis in self.inputs.items()
        ]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Raises InputError or StageError."""
        given = {n: a for n, a in zip(self.inputs, inputs, strict=True) if not is_absent(a)}
        return self._run(Signature(self.plan.inputs).check_all(given))

    def run_rows(self, *rows: Row) -> Row:
        results = zip(self.outputs.items(), self.run(self.whole(*rows)), strict=True)
        return {name: np.moveaxis(a, axis, 0) if axis else a for (name, axis), a in results}


def _others(array: Array) -> list[float]:
    if array.dtype.hasobject or not array.size:
        return []
    values = [False, True] if array.dtype.kind == "b" else [0, 1, 2]
    return [each for each in values if not np.all(array == each)]


def alone(
    stage: StagePlan, inputs: Sequence[Array], outputs: Sequence[Array], optional: Container[str]
) -> Plan:
    """One stage as a Plan, from its tensors in a run. A stage with `state` is given that too."""
    part = stage.part
    if part.holding:
        part = replace(part, inputs=[*part.holding.inputs], holding=None)
    declared = {} if part.function else {spec.name: spec for spec in _declared_inputs(part)}
    given, made = (
        tuple(declared.get(n, TensorSpec.like(n, a)) for n, a in zip(names, arrays, strict=True))
        for names, arrays in ((part.inputs, inputs), (part.outputs, outputs))
    )
    given = tuple(replace(spec, optional=spec.name in optional) for spec in given)
    reads, writes = list(range(len(given))), list(range(len(given), len(given) + len(made)))
    own = replace(stage, part=part, reads=reads, writes=writes)
    return Plan(stage.name, given, made, tuple(writes), (own,))


def _declared_inputs(part: Part) -> list[TensorSpec]:
    def read() -> list[TensorSpec]:
        from stageline.pipeline.graph.graph import spec_of  # it brings ONNX in
        from stageline.pipeline.graph.reader import read_model

        return list(filter(None, map(spec_of, read_model(Path(part.path)).graph.inputs)))

    return remember("declared inputs", read, [SourceFile(Path(part.path))])
