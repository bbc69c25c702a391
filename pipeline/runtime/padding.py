"""Finds the axes that `batching.pad` may lengthen, and proves by runs that this changes nothing.

No reading of a graph could: whether a mask hides the padding depends on values.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stageline.common.arrays import Array, type_name
from stageline.common.errors import ConfigError, InputError, StageError, suggest
from stageline.pipeline.core.batching import Axis, Batching, Extent, Growth, is_coarse
from stageline.pipeline.core.difference import difference, is_comparable, tolerance_for
from stageline.pipeline.runtime.rows import NOISE_MARGIN, variants
from stageline.pipeline.runtime.subject import Row, Subject, Unchecked

_FAILURES = InputError, StageError
_SCALES = [sign * 10.0**power for power in range(-3, 5) for sign in (1, -1)]
_FAR = 512, 256, 128, 64, 32, 16  # lengths to pad to as well, of which the first that runs will do


class _Probe(NamedTuple):
    """One row's inputs, and its outputs with no padding."""

    inputs: Sequence[Array]
    extent: Extent
    outputs: Sequence[Array]


def with_padding(
    subject: Subject, rules: Batching, pad: Mapping[str, float], tolerance: float
) -> Batching:
    """Raises ConfigError unless each input in `pad` has an axis that padding does no harm to."""
    rules = replace(rules, fills=_fills(subject, pad))
    names, proved = list(subject.inputs), []
    harmed: dict[int, ConfigError] = {}
    for axes in _lengths(subject, pad):
        try:
            proved.append(_Proof(subject, replace(rules, lengths=[axes]), tolerance).rules())
        except ConfigError as error:
            harmed = {i: error for i, _ in axes} | harmed
    lengths = [each.lengths[0] for each in proved]
    for name in pad:
        if all(names[i] != name for axes in lengths for i, _ in axes):
            raise harmed.get(names.index(name)) or _refusal(f"{name!r} has no length that can vary")
    if len(proved) > 1:
        proved = [_Proof(subject, replace(rules, lengths=lengths), tolerance).rules()]
    return replace(proved[0], rounds=any(each.has_driver for each in subject.plan.placements))


def check_padding(subject: Subject, rules: Batching, tolerance: float) -> None:
    """That rules hold for another sample too, unless its requests are never padded."""
    if rules.lengths and rules.measure(list(subject.sample.values())):
        _Proof(subject, replace(rules, inputs=[*subject.inputs.values()]), tolerance).rules()


class _Proof:
    """The runs for some lengths, which are padded together."""

    def __init__(self, subject: Subject, rules: Batching, tolerance: float) -> None:
        self._subject, self._rules, self._tolerance = subject, rules, tolerance
        self._free = [axis is not None and not _is_mask(n) for n, axis in subject.inputs.items()]

    def rules(self) -> Batching:
        """With how the outputs grow. Raises ConfigError."""
        probes = list(self._probes())
        if not probes:
            raise _unproved("no row of the sample runs by itself, with a mask unlike its padding")
        # The shortest are the most sensitive to padding, and the furthest from a model's limit.
        shortest = min(probes, key=lambda each: each.extent)
        longest = max(probes, key=lambda each: each.extent).extent.lengths
        try:
            self._rules = replace(self._rules, growths=self._growths(shortest))
        except _FAILURES as error:
            raise self._failure(error) from error
        compared: set[str] = set()
        reached = longest

        def pad(some: Sequence[_Probe], lengths: tuple[int, ...]) -> None:
            nonlocal reached
            for probe in (each for each in some if each.extent.lengths != lengths):
                with suppress(*_FAILURES):  # such a batch would run again without padding
                    compared.update(self._compare([probe], Extent(1, lengths)))
                    reached = max(reached, lengths)

        pad(probes, longest)
        pad(probes, tuple(2 * each + 3 for each in longest))
        for far in _FAR:
            if far > max(reached) and far ** len(longest) <= _FAR[0] ** 2:
                with suppress(Unchecked):  # it may cut its input short before that
                    pad([shortest, *probes[:1], *probes[-2:]], (far,) * len(longest))
        mixed = [shortest, probes[0], probes[-1]]
        with suppress(*_FAILURES):
            compared |= self._compare(mixed, Extent(3, tuple(each + 1 for each in longest)))
        if missing := [name for name in self._subject.outputs if name not in compared]:
            raise _unproved(
                f"no padded run gives finite values of output {missing[0]!r} to compare"
            )
        # An output such as a class can hide a change, so there the values before it count too.
        if any(map(is_coarse, shortest.outputs)):
            if any(stage.part.function for stage in self._subject.plan.stages):
                # A function's inner values cannot be seen, so it gets inputs of all sizes.
                pad(list(self._scaled(shortest)), reached)
            longer = Extent(1, tuple(each + 1 for each in longest))
            if node := self._find_leak(shortest, longer):
                raise _refusal(f"padding changes the result of {node}")
        return replace(self._rules, longest=reached)

    def _probes(self) -> Iterator[_Probe]:
        """Rows of full length and of the least that runs, with values on both sides of the fill."""
        rows = self._subject.rows
        masks = {name: array for name, array in rows[0].items() if _is_mask(name)}
        for row in [*rows, *(each | masks for each in variants(rows[0])), *_one_sided(rows[0])]:
            inputs = self._shortened(self._subject.whole(row), sys.maxsize)
            if full := self._probe(inputs):
                yield full
            lengths = full.extent.lengths if full else ()
            for size in (1, 2, max(lengths) // 2) if lengths else ():
                if size < max(lengths) and (short := self._probe(self._shortened(inputs, size))):
                    yield short
                    break

    def _scaled(self, probe: _Probe) -> Iterator[_Probe]:
        """Of all sizes, so that one of them is near any threshold."""
        for scale in _SCALES:
            with np.errstate(over="ignore"):
                inputs = [
                    array * array.dtype.type(scale)
                    if array.dtype.kind == "f" and is_free
                    else array
                    for array, is_free in zip(probe.inputs, self._free, strict=True)
                ]
            yield from filter(None, [self._probe(inputs)])

    def _probe(self, inputs: Sequence[Array]) -> _Probe | None:
        named = zip(self._subject.inputs, inputs, self._rules.fills, strict=True)
        if any(_is_mask(name) and np.all(array == fill) for name, array, fill in named):
            return None
        with suppress(*_FAILURES):
            if extent := self._rules.measure(inputs):
                return _Probe(inputs, extent, self._subject.run(inputs))
        return None

    def _shortened(self, inputs: Sequence[Array], size: int) -> list[Array]:
        short = list(inputs)
        for i, axis in (each for axes in self._rules.lengths for each in axes):
            short[i] = short[i][(slice(None),) * axis + (slice(size),)]
        # A row's count of its own elements, as speech models take one, has to stay within them.
        most = min(short[i].shape[axis] for (i, axis), *_ in self._rules.lengths)
        for i, name in enumerate(self._subject.inputs):
            if "len" in name.lower() and short[i].ndim == 1 and short[i].dtype.kind in "iu":
                short[i] = short[i].clip(1, most)
        return short

    def _growths(self, probe: _Probe) -> list[Growth]:
        own = probe.extent.lengths
        longer = [tuple(n + (i == k) for i, n in enumerate(own)) for k in range(len(own))]
        runs = [self._subject.run(self._rules.join([probe.inputs], Extent(1, n))) for n in longer]
        growths = []
        for output, array in enumerate(probe.outputs):
            for axis, size in enumerate(array.shape):
                steps = [sum(run[output].shape[axis : axis + 1]) - size for run in runs]
                if any(steps):
                    base = size - Growth(output, axis, 0, steps).size(own)
                    growths.append(Growth(output, axis, base, steps))
        return growths

    def _compare(self, probes: Sequence[_Probe], whole: Extent) -> set[str]:
        """Returns the outputs that had something to compare."""
        joined, compared = self._rules.join([each.inputs for each in probes], whole), set()
        runs, parts = [self._subject.run(joined) for _ in range(2)], [p.extent for p in probes]
        for output, name in enumerate(self._subject.outputs):
            try:
                first, again = (self._rules.deal(output, run[output], parts, whole) for run in runs)
            except ValueError as error:
                raise _unproved(f"output {name!r} cannot be cut back, as {error}") from error
            for probe, padded, repeated in zip(probes, first, again, strict=True):
                if padded.shape != (plain := probe.outputs[output]).shape:
                    shapes = f"from {list(plain.shape)} to {list(padded.shape)}"
                    raise _refusal(f"output {name!r} cannot be cut back, as it goes {shapes}")
                noise = difference(repeated, padded)  # of a model that is random
                allowed = tolerance_for(plain, self._tolerance) + NOISE_MARGIN * noise
                if difference(padded, plain) > allowed:
                    node = self._find_leak(probe, Extent(1, whole.lengths))
                    raise _refusal(f"padding changes output {name!r}{node and f', from {node} on'}")
                if is_comparable(plain) and np.isfinite(noise):
                    compared.add(name)
        return compared

    def _find_leak(self, probe: _Probe, whole: Extent) -> str:
        from stageline.pipeline.probe.leak import find_leak  # it brings ONNX in

        padded = self._rules.join([probe.inputs], whole)
        return find_leak(self._subject.plan, probe.inputs, padded, self._tolerance)

    def _failure(self, error: Exception) -> Unchecked:
        names, (axes, *_) = list(self._subject.inputs), self._rules.lengths
        first, axis = axes[0]
        size, padded = self._subject.sample[names[first]].shape[axis], {i for i, _ in axes}
        for i, (name, array) in enumerate(self._subject.sample.items()):
            if i not in padded and size in array.shape[1:]:
                problem = f"a padded run fails, and {name!r} is as long as {names[first]!r}"
                return _unproved(f"{problem} ({error})", "add it to `pad`")
        return _unproved(f"a padded run fails ({error})")


def _refusal(reason: str) -> ConfigError:
    remedy = "remove `pad`, or pad a mask too"
    return ConfigError(f"`batching.pad` must not change a result, but {reason}; {remedy}")


def _unproved(reason: str, remedy: str = "remove `pad`, or give a real `sample`") -> Unchecked:
    return Unchecked(f"cannot check that `batching.pad` changes no result: {reason}; {remedy}")


def _fills(subject: Subject, pad: Mapping[str, float]) -> list[float]:
    for name, fill in pad.items():
        if name not in subject.inputs:
            raise ConfigError(
                f"`batching.pad`: {name!r} is no input; {suggest(name, subject.inputs)}"
            )
        if subject.inputs[name] is None:
            raise ConfigError(f"`batching.pad`: input {name!r} has no rows; leave it out")
        if not _holds(array := subject.sample[name], fill):
            kind = type_name(array.dtype)
            raise ConfigError(f"`batching.pad`: input {name!r} is {kind}, which cannot hold {fill}")
    return [pad.get(name, 0) for name in subject.inputs]


def _holds(array: Array, fill: float) -> bool:
    if array.dtype.kind in "iu":
        return fill % 1 == 0 and np.iinfo(array.dtype).min <= fill <= np.iinfo(array.dtype).max
    if array.dtype.kind == "f":
        return abs(fill) <= float(np.finfo(array.dtype).max) or abs(fill) == np.inf
    return array.dtype.kind == "b" and fill in (0, 1)


def _lengths(subject: Subject, pad: Mapping[str, float]) -> list[list[Axis]]:
    """Varying axes are one length if they have one name, or one position and size in the sample."""
    lengths: list[tuple[set[object], list[Axis]]] = []
    for i, spec in enumerate(subject.plan.inputs):
        sizes = subject.sample[spec.name].shape if spec.name in pad else ()
        for axis, size in list(enumerate(sizes))[1:]:
            if not isinstance(told := spec.shape[axis] if spec.shape else None, int):
                marks: set[object] = {(axis, size), (told or axis, size)}
                axes = [(i, axis)]
                for other in [each for each in lengths if each[0] & marks]:
                    lengths.remove(other)
                    marks, axes = marks | other[0], other[1] + axes
                lengths.append((marks, axes))
    return [axes for _, axes in lengths]


def _one_sided(row: Row) -> list[Row]:
    """A maximum or a minimum shows the padding only if that is beyond all of the row's values."""
    names = [name for name, a in row.items() if a.dtype.kind in "fi" and not _is_mask(name)]
    return [
        row | {name: np.asarray(sign * (np.abs(row[name]) + 1), row[name].dtype) for name in moved}
        for moved in dict.fromkeys([tuple(names), *zip(names)])
        for sign in (-1, 1)
    ]


def _is_mask(name: str) -> bool:
    """A mask keeps its values in every probe: others, or none set, mean nothing to a model."""
    return "mask" in name.lower()
