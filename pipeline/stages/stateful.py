"""A stage of a pipeline with `state`."""

from stageline.common.arrays import size_of
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.holder import Holder, Tensors
from stageline.pipeline.stages.stage import Ran
from stageline.pipeline.stages.step import NOTHING, Action, StateLost, Step


class StatefulStage(Holder):
    """A `Holder` of whole tensors. A step with no base brings their values along.

    It keeps a step's base beside the new version, since a later stage may yet fail the request.
    """

    def __init__(self, part: Part, placement: Placement) -> None:
        super().__init__(part, placement)
        self._versions: dict[int, dict[int, Tensors]] = {}  # by place and stamp
        self._sizes: dict[int, int] = {}  # by place

    @property
    def _bytes(self) -> int:
        return sum(self._sizes.values())

    def _run(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        pairs, ((place, base, stamp, *_),) = self._holding.pairs, step.rows
        if not pairs:
            return self._run_model(inputs)
        if base and base not in self._versions.get(place, ()):
            raise StateLost
        versions = {base: self._versions[place][base]} if base else {}
        results, ran = self._run_model(inputs | versions.get(base, {}))
        versions[stamp] = {name: results[output].copy() for name, output in pairs}
        self._versions[place] = versions
        self._sizes[place] = sum(size_of(each.values()) for each in versions.values())
        if step.action is not Action.SHOW:
            results |= {output: NOTHING for _, output in pairs}
        return results, ran

    def _free(self, place: int, newest: int) -> None:
        if place in self._versions and max(self._versions[place]) <= newest:
            del self._versions[place], self._sizes[place]
