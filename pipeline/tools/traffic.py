"""The tensors that one request takes from stage to stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stageline.common.arrays import Array, pack_strings
from stageline.pipeline.core.plan import Plan, TensorSpec
from stageline.pipeline.probe.trace import StageTrace
from stageline.pipeline.runtime.holding import holder


class SizedTensor(NamedTuple):
    """A tensor as the sample makes it."""

    spec: TensorSpec
    size: int  # in bytes


@dataclass(frozen=True)
class Traffic:
    """All that one stage reads from one earlier stage."""

    source: int  # -1: the request's inputs
    target: int  # the number of stages: its results
    tensors: list[SizedTensor]  # the largest first

    @property
    def size(self) -> int:
        return sum(each.size for each in self.tensors)


def find_traffic(plan: Plan, inputs: Sequence[Array], steps: Sequence[StageTrace]) -> list[Traffic]:
    made = {i: (-1, _weigh(spec.name, inputs[i])) for i, spec in enumerate(plan.inputs)}
    for i, (stage, step) in enumerate(zip(plan.stages, steps, strict=True)):
        for tensor, named in zip(stage.writes, step.outputs.items(), strict=True):
            made[tensor] = i, _weigh(*named)
    links: dict[tuple[int, int], list[SizedTensor]] = {}
    staying = _staying(plan)
    for target, reads in enumerate([*(stage.reads for stage in plan.stages), plan.results]):
        for tensor in dict.fromkeys(each for each in reads if each not in staying):
            source, each = made[tensor]
            links.setdefault((source, target), []).append(each)
    return [
        Traffic(*ends, sorted(tensors, key=lambda each: -each.size))
        for ends, tensors in sorted(links.items())
    ]


def _staying(plan: Plan) -> set[int]:
    """The tensors that never leave a stage. A decoder's stages make inputs and pick tokens."""
    if plan.decoder:
        return {*range(len(plan.inputs)), *plan.results}
    held = [each for each in plan.state if holder(plan, each) is not None]
    inputs, outputs = {each.input for each in held}, {each.output for each in held}
    read = {i for i, spec in enumerate(plan.inputs) if spec.name in inputs}
    return read | {t for t, s in zip(plan.results, plan.outputs, strict=True) if s.name in outputs}


def _weigh(name: str, array: Array) -> SizedTensor:
    size = len(pack_strings(array)) if array.dtype == object else array.nbytes
    return SizedTensor(TensorSpec(name, array.dtype, array.shape), size)
