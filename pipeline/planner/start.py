"""The shape of the zeros with which a sequence's state starts.

A size that a model leaves open may follow an ordinary input, as the batch does, may be the same for
all requests, or may grow from 0. A wrong choice can run and give wrong results, since sizes
broadcast. So the sizes' names give a guess, runs check it, and what stays in doubt is refused.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from stageline.common.arrays import Shape
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.core.state import StateTensor

InputAxis = tuple[str, int]
Shapes = Mapping[str, tuple[Shape, Shape]]  # by state: of its input and its output

_GENERATED = re.compile(r"_dim_\d+$|^unk__")  # an exporter's name for a size that it cannot tell


class Pair(NamedTuple):
    """A state's input, and its output if the model that reads it writes that."""

    input: TensorSpec
    output: TensorSpec | None


class Trials(NamedTuple):
    """What can be tried on the sample, or with `True` on one that has twice its rows."""

    run: Callable[[Iterable[StateTensor], bool], Shapes]
    # The sizes of the model's inputs from earlier stages by name, and under "" the sample's rows.
    sizes: Callable[[bool], Mapping[str, int]]


@dataclass(eq=False)
class _OpenAxis:
    """An axis of a state whose size the model does not fix."""

    spec: TensorSpec
    index: int
    size: int | InputAxis  # the guess so far
    named: bool  # the names of the sizes say so, which has to do where no run succeeds

    def sizes(self, shapes: Shapes) -> tuple[int, int]:
        before, after = shapes[self.spec.name]
        if len(before) != len(after):
            raise _unknown(self.spec, f"its output has the shape {list(after)} in a trial run")
        return before[self.index], after[self.index]


def find_starts(
    pairs: Sequence[Pair],
    given: Sequence[TensorSpec],
    computed: Iterable[TensorSpec],
    trials: Trials,
) -> list[StateTensor]:
    """`given` are the pipeline's ordinary inputs, and `computed` the model's from earlier stages.

    The tensors' outputs are left for the caller to name.
    """
    rows: int | InputAxis = next(((spec.name, 0) for spec in given if spec.shape), 1)
    known: dict[object, int | InputAxis] = {
        size: (spec.name, index)
        for spec in reversed(given)
        for index, size in enumerate(spec.shape or ())
        if isinstance(size, str)
    }
    inner = {size for spec in computed for size in spec.shape or () if isinstance(size, str)}
    for spec, _ in pairs:
        for name in sorted(inner.intersection(spec.shape or ())):
            known[name] = _size_within(name, spec, rows, trials)
    axes = [axis for pair in pairs for axis in _guess(pair, known, rows)]

    def tensors(growing_from: int = 0) -> list[StateTensor]:
        starts: dict[TensorSpec, list[Any]] = {spec: list(spec.shape or ()) for spec, _ in pairs}
        for axis in axes:
            starts[axis.spec][axis.index] = axis.size or growing_from
        return [StateTensor(s.name, "", s.dtype.name, tuple(start)) for s, start in starts.items()]

    written = {pair.input for pair in pairs if pair.output}
    if doubt := next((a for a in axes if a.spec not in written and not a.named), None):
        raise _unknown(doubt.spec, "its output comes from another stage")
    if own := [axis for axis in axes if axis.spec in written]:
        _check(own, lambda growing_from, doubled: trials.run(tensors(growing_from), doubled))
    return tensors()


def _size_within(
    name: str, spec: TensorSpec, rows: int | InputAxis, trials: Trials
) -> int | InputAxis:
    """The first size of a state's axis, where an earlier stage decides that size."""
    once = twice = trials.sizes(False)
    with suppress(ConfigError):
        twice = trials.sizes(True)
    if once[name] == twice[name]:
        return once[name]
    if (once[name], twice[name]) != (once[""], twice[""]):
        raise _unknown(spec, f"an earlier stage decides the size {name!r}")
    return rows


def _guess(
    pair: Pair, known: Mapping[object, int | InputAxis], rows: int | InputAxis
) -> Iterable[_OpenAxis]:
    if (before := pair.input.shape) is None:
        raise _unknown(pair.input, "the model does not declare its rank")
    after = (pair.output and pair.output.shape) or before
    has_batch = any(size in known for size in before)
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        if old in known:
            yield _OpenAxis(pair.input, index, known[old], named=new == old)
        elif not isinstance(old, int):
            renamed = old and isinstance(new, str) and new != old and not _GENERATED.search(new)
            grows = bool(has_batch and renamed)
            yield _OpenAxis(pair.input, index, 0 if grows else rows, named=grows)


def _check(axes: Sequence[_OpenAxis], run: Callable[[int, bool], Shapes]) -> None:
    """Mend the guesses by what the runs show. `run` takes the size of the axes that grow."""

    def attempt(growing_from: int = 0, doubled: bool = False) -> Shapes | None:
        try:
            return run(growing_from, doubled)
        except ConfigError as error:
            failures.append(error)
            return None

    failures: list[ConfigError] = []
    shapes = attempt()
    if shapes and (changing := [a for a in axes if a.size and len({*a.sizes(shapes)}) > 1]):
        for axis in changing:
            axis.size, axis.named = 0, False
        shapes = attempt()
    if not shapes:
        if doubt := next((axis for axis in axes if not axis.named), None):
            reason = "a trial run fails, perhaps only for want of a real `sample`"
            raise ConfigError(f"{_unknown(doubt.spec, reason)} ({failures[-1]})")
        return

    growing = [axis for axis in axes if not axis.size]
    longer = attempt(growing_from=1) if growing else None  # a mask may not fit that
    for axis in growing:
        _, grown = axis.sizes(shapes)
        if not grown or not (axis.sizes(longer)[1] > grown if longer else axis.named):
            raise _unknown(axis.spec, "not each of its open sizes grows or follows an input")

    guessed = [axis for axis in axes if axis.size and not axis.named]
    for axis in guessed:
        if sum(other.size == axis.size for other in axes if other.spec is axis.spec) > 1:
            raise _unknown(axis.spec, "only one of its open sizes can be the batch")
    if guessed and not attempt(doubled=True):
        for axis in guessed:
            axis.size = axis.sizes(shapes)[0]


def _unknown(spec: TensorSpec, reason: str) -> ConfigError:
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in spec.shape or [None])
    return ConfigError(
        f"state: the first shape of {spec.name!r} ({spec}) is not known, as {reason}; give it "
        f"with `shapes: {{{spec.name}: [{sizes}]}}`, with 0 for an axis that grows"
    )
