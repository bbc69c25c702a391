"""What stages with state have in common: a stage around another, which takes a step first."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stageline.common.arrays import Array
from stageline.pipeline.core.plan import Part, Placement
from stageline.pipeline.stages import load_part
from stageline.pipeline.stages.stage import ArrayOutputs, Outputs, Ran, Upcoming
from stageline.pipeline.stages.step import NOTHING, Action, Step

Tensors = dict[str, Array]


class Holder(ABC):
    """A `Stage` that keeps its part of each sequence's state."""

    def __init__(self, part: Part, placement: Placement) -> None:
        assert part.holding
        self._holding, self._inputs, self._outputs = part.holding, part.inputs[1:], part.outputs
        model = replace(part, inputs=[*part.holding.inputs], outputs=[*part.holding.outputs])
        # A CPU's capture is a binding to the slot, where these tensors do not lie.
        capture = placement.capture and placement.device.backend.is_gpu
        self._stage = stage = load_part(model, replace(placement, capture=capture))
        self.device_name, self.replay, self.on_cpu = stage.device_name, stage.replay, stage.on_cpu

    @property
    @abstractmethod
    def _bytes(self) -> int:
        """What it holds now."""

    @abstractmethod
    def _run(self, step: Step, inputs: Tensors) -> tuple[Tensors, Ran]:
        """Raises StateLost."""

    @abstractmethod
    def _free(self, place: int, newest: int) -> None:
        """Unless it has a version with a later stamp."""

    def run(
        self, inputs: Sequence[Array], outputs: Outputs, upcoming: Upcoming | None = None
    ) -> Ran:
        step = Step.decode(inputs[0])
        if step.action is Action.FREE:
            results, ran = dict.fromkeys(self._outputs, NOTHING), Ran("freed")
        else:
            results, ran = self._run(step, dict(zip(self._inputs, inputs[1:], strict=True)))
        outputs.write([results[name] for name in self._outputs])
        for row in step.rows:
            if not row.stamp:
                self._free(row.place, row.base)
        return ran._replace(held=self._bytes)

    def time_nodes(self, inputs: Sequence[Array]) -> list[tuple[str, float]]:
        return []  # kernels are timed on the Plan in which the state travels

    def close(self) -> None:
        self._stage.close()

    def _run_model(self, feeds: Mapping[str, Array]) -> tuple[Tensors, Ran]:
        kept = ArrayOutputs()
        ran = self._stage.run([feeds[name] for name in self._holding.inputs], kept)
        return dict(zip(self._holding.outputs, kept.arrays, strict=True)), ran
