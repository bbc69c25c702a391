"""The kinds of work that operators are made of.

Every step has a *domain*: the numbers from 0 to its size. Its tensors are views with that many
elements, and number i stands for the i-th element of each, in row-major order. So a step knows
nothing of the graph's shapes, and a reshape between two steps is no obstacle to fusing them.

No element of a buffer is written twice, but by a routine that also reads that buffer. Steps may
therefore run in any order in which each comes after the writers of what it reads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from stageline.pipeline.kernels.packed import Packed
from stageline.pipeline.kernels.tensor import Tensor

Operand = Tensor | np.generic
Argument = Operand | int | float

USUAL_AXES = 3  # the most along which a window slides, in all but rare models


class Formula(NamedTuple):
    """A function of numbers, in C: an expression, or statements that end in a `return`."""

    parameters: tuple[str, ...]
    body: str


@dataclass(frozen=True)
class Map:
    """An elementwise step: out[i] = formula(operands[0][i], ...)."""

    node: str
    formula: Formula
    out: Tensor
    operands: tuple[Operand, ...]

    def repeated(self, times: int) -> Self:
        """The same work in a larger domain, where `times` numbers in a row stand for one."""
        operands = (repeat(x, times) if isinstance(x, Tensor) else x for x in self.operands)
        return replace(self, out=repeat(self.out, times), operands=tuple(operands))


@dataclass(frozen=True)
class Reduce(Map):
    """A step that folds each row of `length` elements by `formula`. Its operands: the start, and x.

    `out` repeats each result along its row. A row of x has one stride.
    """

    length: int


@dataclass(frozen=True)
class Producer:
    """Code that makes the elements of a dense `out`, a few neighbours at a time.

    `prepare` runs for the `count` elements from `first`, which are at most SPAN and never cross a
    multiple of `run`. Then `value` gives element `first + at`. An argument is a variable of its
    name, and `x(i)` reads element i of the tensor x. `value` must read in range even on a branch
    that is not taken, since a vector unit takes both.
    """

    node: str
    out: Tensor
    run: int
    prepare: str
    value: str
    arguments: Mapping[str, Argument]

    @property
    def operands(self) -> list[Argument]:
        return list(self.arguments.values())


class Slide(NamedTuple):
    """A window's movement along one axis of an image."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int
    out: int


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or a pool."""

    slides: tuple[Slide, ...]
    transposed: bool = False

    @property
    def taps(self) -> int:
        return math.prod(slide.window for slide in self.slides)

    @property
    def is_usual(self) -> bool:
        """Whether it is of the kind that libraries have."""
        crops = any(min(slide.before, slide.after) < 0 for slide in self.slides)
        return len(self.slides) <= USUAL_AXES and not (self.transposed or crops)

    @property
    def arguments(self) -> dict[str, int]:
        return {
            f"{field}{axis}": value
            for axis, slide in enumerate(self.slides)
            for field, value in slide._asdict().items()
        }

    def locate(self, output: str) -> str:
        """C that sets `pixel` to the one that `tap` of an output pixel's window lies on.

        Pixels count through all images. It means nothing unless `inside`. `padded` is also true
        on the padding.
        """
        lines = [f"int rest = {output}, taps_left = tap, pixel = 0, pitch = 1;"]
        lines.append("int inside = 1, padded = 1;")
        for i in reversed(range(len(self.slides))):
            reach = f"(taps_left{f' % window{i}' if i else ''}) * dilation{i}"
            if self.transposed:
                lines.append(f"const int spread{i} = rest % out{i} + before{i} - {reach};")
                lines.append(f"const int at{i} = spread{i} / stride{i};")
                lines.append(f"inside &= at{i} * stride{i} == spread{i};")
            else:
                lines.append(f"const int at{i} = rest % out{i} * stride{i} - before{i} + {reach};")
            lines.append(f"inside &= (unsigned)at{i} < (unsigned)size{i};")
            lines.append(f"padded &= at{i} < size{i} + after{i};")
            lines.append(f"pixel += at{i} * pitch; pitch *= size{i};")
            lines.append(f"rest /= out{i}; taps_left /= window{i};")
        return "\n".join([*lines, "pixel += rest * pitch;"])


@dataclass(frozen=True)
class Product:
    """A matrix product: out[i, j] = a[i, j] @ b[i, j] for batches i and j. `out` fills its buffer.

    With a `window` it is a convolution. Then `a` is dense, [images, *pixels, channels], and stands
    for a matrix that is never built: a row for each output pixel, holding the channels of group j
    under each tap in turn.
    """

    node: str
    out: Tensor
    a: Tensor
    b: Tensor
    window: Window | None = None
    exact: bool = False  # its factors are integers, and no library promises not to round their sums

    @property
    def operands(self) -> list[Tensor]:
        return [self.a, self.b]

    @property
    def library(self) -> str | None:
        """The kind of library that could compute it."""
        if self.exact:
            return None
        if self.window:
            return "convolutions" if self.window.is_usual else None
        return "matrices"


@dataclass(frozen=True)
class PackedProduct:
    """A product of two matrices: out = a @ b. `a` and `out` fill their buffers."""

    node: str
    out: Tensor
    a: Tensor
    b: Packed

    @property
    def operands(self) -> list[Tensor]:
        return [self.a, *self.b.tensors.values()]


@dataclass(frozen=True)
class Routine:
    """Work with a kernel of its own, which reads and writes where it likes.

    `body` runs in `groups` work-groups of THREADS threads: one on a CPU. Its arguments are as a
    producer's, and it counts as reading them all.
    """

    node: str
    writes: Sequence[Tensor]
    body: str
    groups: int
    arguments: Mapping[str, Argument]

    @property
    def operands(self) -> list[Argument]:
        return list(self.arguments.values())


Step = Map | Producer | Product | PackedProduct | Routine


def repeat(x: Tensor, times: int) -> Tensor:
    return Tensor(x.buffer, (*x.shape, times), (*x.strides, 0), x.offset).merged()


def reads(step: Step) -> list[Tensor]:
    return [operand for operand in step.operands if isinstance(operand, Tensor)]


def writes(step: Step) -> Sequence[Tensor]:
    return step.writes if isinstance(step, Routine) else [step.out]
