"""A stage of a pipeline with `state`."""

from collections.abc import Sequence

from stageline.common.arrays import Array, size_of
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages.holder import Holder, Tensors
from stageline.pipeline.stages.stage import Outputs, Ran
from stageline.pipeline.stages.step import NOTHING, Action, StateLost, Step


class StatefulStage(Holder):
    """A `Holder` of whole tensors. A step with no base brings their values along.

    It keeps a step's base beside the new version, since a later stage may yet fail the request.
    """

    def __init__(self, part: Part, placement: Placement) -> None:
        super().__init__(part, placement)
        self._versions: dict[int, dict[int, Tensors]] = {}  # by place and stamp
        self._sizes: dict[int, int] = {}  # by place
        self.model = self._stage

    def before(self, step: Step, inputs: Sequence[Array]) -> list[Array]:
        """The inputs of its `model`, for a caller that runs several steps as one batch."""
        feeds = self._with_state(step, dict(zip(self._inputs, inputs, strict=True)))
        return [feeds[name] for name in self._holding.inputs]

    def after(self, step: Step, results: Sequence[Array], outputs: Outputs) -> int:
        """Finish such a step with its rows of the results. Returns the bytes that it holds."""
        kept = self._keep(step, dict(zip(self._holding.outputs, results, strict=True)))
        outputs.write([kept[name] for name in self._outputs])
        return self._bytes

    @property
    def _bytes(self) -> int:
        return sum(self._sizes.values())

    def _run(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        results, ran = self._run_model(self._with_state(step, inputs))
        return self._keep(step, results), ran

    def _with_state(self, step: Step, inputs: Tensors) -> Tensors:
        ((place, base, *_),) = step.rows
        if not (base and self._holding.pairs):
            return inputs
        if base not in self._versions.get(place, ()):
            raise StateLost
        return inputs | self._versions[place][base]

    def _keep(self, step: Step, results: Tensors) -> Tensors:
        """Returns the results as they are to travel."""
        pairs, ((place, base, stamp, *_),) = self._holding.pairs, step.rows
        if not pairs:
            return results
        versions = {base: self._versions[place][base]} if base else {}
        versions[stamp] = {name: results[output].copy() for name, output in pairs}
        self._versions[place] = versions
        self._sizes[place] = sum(size_of(each.values()) for each in versions.values())
        if step.action is Action.SHOW:
            return results
        return results | {output: NOTHING for _, output in pairs}

    def _free(self, place: int, newest: int) -> None:
        if place in self._versions and max(self._versions[place]) <= newest:
            del self._versions[place], self._sizes[place]
