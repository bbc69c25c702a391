"""Takes one request through parts in a `ProbeProcess`, and keeps the tensors on the way.

Each part is loaded on its device for the occasion, one at a time, so a pipeline that is serving
the same Plan is left alone.
"""

import tempfile
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError, StageError, suggest
from stageline.pipeline.core.plan import Part, Placement, Plan, StagePlan
from stageline.pipeline.probe import tasks
from stageline.pipeline.probe.process import ProbeProcess, ProbeTask
from stageline.pipeline.probe.tasks import Arrays

Extra = TypeVar("Extra")
StageTask = ProbeTask[tuple[Arrays, Arrays]]  # such as `tasks.run`


class StageTrace(NamedTuple):
    """One stage's tensors by name."""

    inputs: Arrays
    outputs: Arrays  # as replayed
    first: Arrays  # of the run before that, on the same inputs


class Tracer:
    """One request on its way through parts, with its tensors under keys of the caller's choice."""

    def __init__(self, probe: ProbeProcess, inputs: Iterable[tuple[Hashable, Array]] = ()) -> None:
        self._probe = probe
        self.tensors = dict(inputs)

    def run(
        self,
        task: ProbeTask[tuple[Arrays, Extra]],
        part: Part,
        placement: Placement,
        reads: Sequence[Hashable],
        writes: Sequence[Hashable],
    ) -> tuple[Arrays, Arrays, Extra]:
        """The part's inputs, and what the task returns. `writes` may leave out the last outputs."""
        feeds = {name: self.tensors[key] for name, key in zip(part.inputs, reads, strict=True)}
        outputs, extra = self._probe.run(task, part, placement, feeds)
        self.tensors |= {key: outputs[n] for key, n in zip(writes, part.outputs, strict=False)}
        return feeds, outputs, extra

    def run_stage(
        self,
        stage: StagePlan,
        placement: Placement,
        inner: Collection[str] = (),
        given: Arrays | None = None,
        task: StageTask = tasks.run,
    ) -> StageTrace:
        """The tensors in `given` take the place of those that the stage would compute."""
        with tempfile.TemporaryDirectory() as folder:
            part = stage.part
            if inner or given:
                from stageline.pipeline.probe.inner import rewritten  # it brings ONNX in

                part = rewritten(part, inner, given or {}, Path(folder))
            try:
                step = StageTrace(*self.run(task, part, placement, stage.reads, stage.writes))
            except ConfigError as error:
                raise StageError(f"{stage}: {error}", stage=stage.name) from error
        if part.function and given:
            step.outputs.update(given)
            self.tensors |= zip(stage.writes, step.outputs.values(), strict=True)
        return step


def trace(
    plan: Plan,
    inputs: Sequence[Array],
    inner: Mapping[int, Collection[str]] | None = None,
    replica: int = 0,
) -> list[StageTrace]:
    """Stage i also outputs those of `inner[i]` that it has. Given `inner`, stop after its last."""
    inner = inner or {}
    with ProbeProcess() as probe:
        tracer = Tracer(probe, enumerate(inputs))
        return [
            tracer.run_stage(stage, stage.replicas[replica % len(stage.replicas)], inner.get(i, ()))
            for i, stage in enumerate(plan.stages[: max(inner) + 1] if inner else plan.stages)
        ]


def inspect(plan: Plan, inputs: Sequence[Array], names: Sequence[str]) -> dict[str, Array]:
    """A bare name means the last stage that has it, and `stage.name` means that stage."""
    from stageline.pipeline.probe.inner import tensor_names  # it brings ONNX in

    homes: dict[str, tuple[int, str]] = {}
    for i, stage in enumerate(plan.stages):
        own = tensor_names(stage.part)
        homes = {f"{stage.name}.{name}": (i, name) for name in own} | homes
        homes |= {name: (i, name) for name in own}
    inner: dict[int, list[str]] = {}
    for name in names:
        if name not in homes:
            raise InputError(f"no stage computes a tensor {name!r}; {suggest(name, homes)}")
        inner.setdefault(homes[name][0], []).append(homes[name][1])
    steps = trace(plan, inputs, inner) if inner else []
    return {name: steps[homes[name][0]].outputs[homes[name][1]] for name in names}
