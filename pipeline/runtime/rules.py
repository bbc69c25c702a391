"""Finds the rules for a pipeline's batches and its stages', with workers that have just loaded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from stageline.common.arrays import Array
from stageline.common.errors import ConfigError, InputError, StageError
from stageline.pipeline.config.keys import BatchingConfig, Config
from stageline.pipeline.core.batching import Batching
from stageline.pipeline.core.difference import TOLERANCE, widened
from stageline.pipeline.core.plan import Plan
from stageline.pipeline.core.state import StateTensor
from stageline.pipeline.runtime.padding import check_padding, with_padding
from stageline.pipeline.runtime.rows import check_rows
from stageline.pipeline.runtime.subject import Run, Subject, Unchecked, alone, unchecked
from stageline.pipeline.stages.step import Action, Row, Step

_SHOW = Step(Action.SHOW, [Row(0)]).encode()  # a step that brings its state, and returns the new


class RuleFinder:
    """A Plan as an instance runs it, and the means to run it or any one of its stages."""

    def __init__(
        self,
        plan: Plan,
        state: Sequence[StateTensor],
        samples: Mapping[int, Sequence[Array]],
        run_stage: Callable[[int, Sequence[Array]], Sequence[Array]],
    ) -> None:
        """`samples` has each stage's inputs, if the sample has come that far."""
        self._plan, self._samples, self._run_stage = plan, samples, run_stage
        inputs = {spec.name: i for i, spec in enumerate(plan.inputs)}
        outputs = dict(zip((spec.name for spec in plan.outputs), plan.results, strict=True))
        self._state = {  # the axis of its rows, by the tensor's number
            tensor: _row_axis(each)
            for each in state
            for tensor in (inputs[each.input], outputs[each.output])
        }

    def for_pipeline(self, config: Config, sample: Sequence[Array], run: Run) -> Batching | None:
        """Raises ConfigError."""
        if not config.batching or config.state:
            return None
        try:
            return _prove(partial(Subject.of, self._plan, sample, run, {}), config.batching)
        except ConfigError as error:
            others = self._others(config.batching) if len(self._plan.stages) > 1 else ""
            raise ConfigError(f"{error}{others}") from error

    def for_stages(self, config: Config) -> dict[int, Batching]:
        """Raises ConfigError."""
        found = {}
        for i, stage in enumerate(self._plan.stages):
            if keys := config.stage_batching.get(stage.name):
                try:
                    found[i] = _prove(partial(self._subject, i), keys)
                except ConfigError as error:
                    raise ConfigError(f"{stage}: {error}{self._others(keys, i)}") from error
        return found

    def _others(self, keys: BatchingConfig, but: int | None = None) -> str:
        """For the end of a refusal: the stages that could have batches of their own."""
        able, unpadded = [], keys.model_copy(update={"pad": {}})
        for i, stage in enumerate(self._plan.stages):
            with suppress(ConfigError):
                if i != but and _prove(partial(self._subject, i), unpadded):
                    able.append(repr(stage.name))
        return f". These stages could have `batching` of their own: {', '.join(able)}" * bool(able)

    def _subject(self, i: int) -> Subject:
        stage = self._plan.stages[i]
        if i not in self._samples:
            raise unchecked("the sample does not pass this stage")
        step = [_SHOW] * bool(stage.part.holding)

        def run(inputs: Sequence[Array]) -> Sequence[Array]:
            return self._run_stage(i, [*step, *inputs])

        sample = self._samples[i][len(step) :]
        names, tensors = stage.part.inputs + stage.part.outputs, stage.reads + stage.writes
        state = {n: self._state[t] for n, t in zip(names, tensors, strict=True) if t in self._state}
        absent = {i for i, s in enumerate(self._plan.inputs) if s.optional and not s.default}
        optional = {name for name, tensor in zip(names, tensors, strict=True) if tensor in absent}
        return Subject.of(alone(stage, sample, run(sample), optional), sample, run, state)


def _prove(make: Callable[[], Subject], keys: BatchingConfig) -> Batching:
    try:
        subject = make()
    except (InputError, StageError) as error:
        raise unchecked(f"the sample fails ({error})") from error
    tolerance = max(widened(TOLERANCE, subject.plan.placements), keys.tolerance or 0)
    equal = check_rows(subject, keys, tolerance)
    axes = list(subject.inputs.values()), list(subject.outputs.values())
    rules = Batching(keys.max_size, keys.max_wait, *axes, [*map([*subject.inputs].index, equal)])
    if keys.pad:
        rules = with_padding(subject, rules, keys.pad, tolerance)
    for how, other in subject.alternatives():
        try:
            with suppress(Unchecked):  # it is no valid value, as a rule
                check_rows(other, keys, tolerance)
                check_padding(other, rules, tolerance)
        except ConfigError as error:
            raise ConfigError(f"with {how}, {error}") from error
    return rules


def _row_axis(state: StateTensor) -> int | None:
    """The one that starts as long as an input's first."""
    tied = (i for i, size in enumerate(state.start) if not isinstance(size, int) and not size[1])
    return next(tied, None)
