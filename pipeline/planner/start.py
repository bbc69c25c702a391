"""The shape of the zeros with which a sequence's state starts.

A size that a model leaves open may follow an ordinary input, as the batch does, or may grow from 0.
A wrong choice can run and give wrong results, so what stays in doubt is refused.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stageline.common.arrays import Shape
from stageline.common.errors import ConfigError
from stageline.pipeline.core.plan import TensorSpec
from stageline.pipeline.core.state import StateTensor

Axis = tuple[str, int]  # of an ordinary input
Size = int | Axis
# Runs the model on the sample and these zeros. For each, the shapes of its input and its output.
Trial = Callable[[Iterable[StateTensor]], Mapping[str, tuple[Shape, Shape]]]

_GENERATED = re.compile(r"_dim_\d+$|^unk__")  # an exporter's name for a size that it cannot tell


class Pair(NamedTuple):
    """A state's input, and its output if the model that reads it writes that."""

    input: TensorSpec
    output: TensorSpec | None


def find_starts(
    pairs: Sequence[Pair], given: Sequence[TensorSpec], trial: Trial
) -> list[StateTensor]:
    """`given` are the ordinary inputs. The tensors' outputs are left for the caller to name."""
    named = {
        size: (spec.name, axis)
        for spec in reversed(given)
        for axis, size in enumerate(spec.shape or ())
        if isinstance(size, str)
    }
    first = next((spec for spec in given if spec.shape), None)
    rows = (first.name, 0) if first and first.shape and not isinstance(first.shape[0], int) else 1
    tensors, doubts = {}, []
    for pair in pairs:
        spec, sizes = pair.input, _declared(pair, named)
        doubts += [(spec, axis) for axis, size in enumerate(sizes) if size is None]
        guesses = (
            named.get(str(name), rows) if size is None else size
            for name, size in zip(spec.shape or (), sizes, strict=True)
        )
        tensors[spec.name] = StateTensor(spec.name, "", spec.dtype.name, tuple(guesses))
    return list((_tried(tensors, doubts, trial) if doubts else tensors).values())


def _declared(pair: Pair, named: Mapping[str, Axis]) -> list[Size | None]:
    """None where the declarations leave doubt."""
    before, after = pair.input.shape, pair.output and pair.output.shape
    if before is None:
        raise _unknown(pair.input, "the model does not declare its rank")
    sizes: list[Size | None] = []
    for old, new in zip(before, after or before, strict=True):
        # Only a batch's name is believed outright. An exporter may give the new steps, the past
        # ones and their sum one name.
        twin = named.get(str(old))
        believed = twin and (not pair.output or (twin[1] == 0 and new == old))
        sizes.append(old if isinstance(old, int) else twin if believed else None)
    has_batch = any(isinstance(size, tuple) for size in sizes)
    for axis, (old, new) in enumerate(zip(before, after or before, strict=True)):
        if has_batch and isinstance(old, str) and isinstance(new, str) and sizes[axis] is None:
            sizes[axis] = None if old in named or new == old or _GENERATED.search(new) else 0
    if None in sizes and not pair.output:
        raise _unknown(pair.input, "its output comes from another stage")
    return sizes


def _tried(
    guessed: Mapping[str, StateTensor], doubts: Sequence[tuple[TensorSpec, int]], trial: Trial
) -> dict[str, StateTensor]:
    """A guess stands if the output has that size too. Otherwise the axis has to grow from 0."""

    def run(tensors: Mapping[str, StateTensor]) -> Mapping[str, tuple[Shape, Shape]]:
        try:
            return trial(tensors.values())
        except ConfigError as error:
            reason = "a trial run fails, perhaps only for want of a real `sample`"
            raise ConfigError(f"{_unknown(doubts[0][0], reason)} ({error})") from error

    tensors, first, growing = dict(guessed), run(guessed), []
    for spec, axis in doubts:
        (before, after), start = first[spec.name], list(tensors[spec.name].start)
        if len(before) != len(after):
            raise _unknown(spec, f"its output has the shape {list(after)} in a trial run")
        if before[axis] != after[axis]:
            start[axis] = 0
            tensors[spec.name] = replace(tensors[spec.name], start=tuple(start))
            growing.append((spec, axis))
    second = run(tensors) if growing else first
    for spec, axis in doubts:
        start = list(tensors[spec.name].start)
        if (spec, axis) in growing:
            sure = second[spec.name][1][axis : axis + 1] < first[spec.name][1][axis : axis + 1]
        else:  # a tensor has one batch axis at most
            batches = [size for size in start if isinstance(size, tuple) and size[1] == 0]
            sure = isinstance(start[axis], tuple) and len(batches) <= 1
        if not sure:
            raise _unknown(spec, "not each of its open sizes grows or follows an input")
    return tensors


def _unknown(spec: TensorSpec, reason: str) -> ConfigError:
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in spec.shape or [None])
    return ConfigError(
        f"state: the first shape of {spec.name!r} ({spec}) is not known, as {reason}; give it "
        f"with `shapes: {{{spec.name}: [{sizes}]}}`, with 0 for an axis that grows"
    )
