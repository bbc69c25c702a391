"""How requests become one batch, and its outputs theirs again: in the front and in a worker alike.

The rules are found and proved while a pipeline warms up.
"""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from stageline.common.arrays import Array, is_absent
from stageline.common.errors import InputError

MAX_PIECES = 1 << 16
_SHORTEST = 16  # of the lengths that are rounded up

Axis = tuple[int, int]  # an input's number, and one of its axes


class Growth(NamedTuple):
    """An output's axis, whose size is `base` plus so many for each element of each length."""

    output: int
    axis: int
    base: int
    steps: Sequence[int]

    def size(self, lengths: Sequence[int]) -> int:
        return self.base + sum(map(int.__mul__, self.steps, lengths))


class Extent(NamedTuple):
    """The sizes in which inputs may differ and still share a batch."""

    rows: int
    lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class Batching:
    """The rules for the batches of a pipeline, or of one stage."""

    max_size: int
    max_wait: float
    inputs: Sequence[int | None]  # the axis of each one's rows; those without have to be equal
    outputs: Sequence[int]
    equal: Sequence[int] = ()  # inputs that may have no rows after all, and so have to be too
    lengths: Sequence[Sequence[Axis]] = ()  # what may be padded: each is some axes of one size
    fills: Sequence[float] = ()  # by input
    growths: Sequence[Growth] = ()
    longest: Sequence[int] = ()  # to which each length has been padded in the proof
    rounds: bool = False  # a GPU captures each shape, so it gets only a few

    def measure(self, inputs: Sequence[Array]) -> Extent | None:
        """None for inputs that cannot be cut or joined. They are the model's to judge, as they are.

        Raises InputError for too many rows.
        """
        rows = [(i, axis) for i, axis in enumerate(self.inputs) if axis is not None]
        count = _one_size(inputs, [each for each in rows if not is_absent(inputs[each[0]])])
        lengths = [_one_size(inputs, axes) for axes in self.lengths]
        if count > MAX_PIECES * self.max_size:
            raise InputError(
                f"the request has {count:,} rows, and the limit is {MAX_PIECES:,} batches of "
                f"{self.max_size:,}; send fewer at once, or raise `batching.max_size`"
            )
        return Extent(count, tuple(lengths)) if count and all(lengths) else None

    def kind(self, inputs: Sequence[Array]) -> Hashable:
        """Inputs can share a batch if this is equal."""
        proved = zip(self.lengths, self.longest, strict=True)
        free = {(i, k) for axes, most in proved for i, k in axes if inputs[i].shape[k] <= most}
        return tuple(
            (array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes())
            if axis is None or i in self.equal or is_absent(array)
            else tuple(
                None if k == axis or (i, k) in free else n for k, n in enumerate(array.shape)
            )
            for i, (array, axis) in enumerate(zip(inputs, self.inputs, strict=True))
        )

    def cut(self, inputs: Sequence[Array], start: int) -> list[Array]:
        """As many rows as a batch takes."""
        return [
            array if axis is None or is_absent(array) else _part(array, axis, start, self.max_size)
            for array, axis in zip(inputs, self.inputs, strict=True)
        ]

    def extent_of(self, parts: Sequence[Extent]) -> Extent:
        """That of their batch."""
        rows = sum(each.rows for each in parts)
        lengths = tuple(map(max, zip(*(each.lengths for each in parts), strict=True)))
        if not self.rounds:
            return Extent(rows, lengths)
        limits = zip(lengths, self.longest, strict=True)
        longer = tuple(max(n, min(_rounded(max(n, _SHORTEST)), most)) for n, most in limits)
        return Extent(max(rows, min(_rounded(rows), self.max_size)), longer)

    def join(self, parts: Sequence[Sequence[Array]], whole: Extent) -> list[Array]:
        """Rows that the parts do not fill are copies of the first, which is known to be valid."""
        joined = []
        for i, (axis, *arrays) in enumerate(zip(self.inputs, *parts, strict=True)):
            if axis is None or is_absent(arrays[0]):
                joined.append(arrays[0])
                continue
            if self.lengths:
                arrays = [self._padded(i, array, whole.lengths) for array in arrays]
                spare = whole.rows - sum(array.shape[axis] for array in arrays)
                arrays += [_part(arrays[0], axis, 0, 1)] * spare
            joined.append(np.concatenate(arrays, axis))
        return joined

    def deal(
        self, output: int, array: Array, parts: Sequence[Extent], whole: Extent
    ) -> list[Array]:
        """A view for each part. Raises ValueError unless the output has the size that is due."""
        axis, growths = self.outputs[output], [g for g in self.growths if g.output == output]
        if array.shape[axis : axis + 1] != (whole.rows,):
            raise ValueError(f"{whole.rows} rows gave an output of {list(array.shape)}")
        if any(array.shape[g.axis : g.axis + 1] != (g.size(whole.lengths),) for g in growths):
            raise ValueError(
                f"lengths of {list(whole.lengths)} gave an output of {list(array.shape)}"
            )
        views, start = [], 0
        for rows, lengths in parts:
            view, start = _part(array, axis, start, rows), start + rows
            for growth in growths:
                if (size := growth.size(lengths)) <= 0:
                    raise ValueError(f"lengths of {list(lengths)} leave nothing of an output")
                view = _part(view, growth.axis, 0, size)
            views.append(view)
        return views

    def rejoin(self, output: int, arrays: Sequence[Array]) -> Array:
        """One request's output, from those of its pieces. Raises ValueError."""
        axis = self.outputs[output]
        if len(shapes := {a.shape[:axis] + a.shape[axis + 1 :] for a in arrays}) > 1:
            raise ValueError(
                f"its micro-batches gave rows of different shapes, {sorted(map(list, shapes))}; "
                "pad to a fixed size, or send at most `batching.max_size` rows"
            )
        return np.concatenate(arrays, axis)

    def encode(self) -> Array:
        return np.frombuffer(json.dumps(vars(self)).encode(), np.uint8)

    @classmethod
    def decode(cls, tensor: Array) -> Self:
        fields = json.loads(tensor.tobytes())
        return cls(**fields | {"growths": [Growth(*each) for each in fields["growths"]]})

    def _padded(self, input: int, array: Array, lengths: Sequence[int]) -> Array:
        shape = list(array.shape)
        for axes, length in zip(self.lengths, lengths, strict=True):
            for axis in (axis for i, axis in axes if i == input):
                shape[axis] = length
        if tuple(shape) == array.shape:
            return array
        padded = np.full(shape, self.fills[input], array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded


def is_coarse(array: Array) -> bool:
    """Whether it is such as a class or a flag, in which a small change by padding need not show."""
    return array.dtype.kind != "f" or np.array_equal(array, array.round())


def _one_size(inputs: Sequence[Array], axes: Sequence[Axis]) -> int:
    """The size of all these axes, or 0. If their inputs are all absent, nothing depends on it."""
    if all(is_absent(inputs[i]) for i, _ in axes):
        return 1
    sizes = {inputs[i].shape[axis : axis + 1] for i, axis in axes}
    return sum(sizes.pop()) if len(sizes) == 1 else 0


def _part(array: Array, axis: int, start: int, count: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, start + count),)]


def _rounded(size: int) -> int:
    """Up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24 ..., which wastes a third at most."""
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return -(-size // step) * step
