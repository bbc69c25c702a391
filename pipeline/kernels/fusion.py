"""Gathers steps into groups, each of which becomes one kernel.

A group starts with any step. Maps over the same domain join it if they read one of its values
element for element, and that value then stays in a register. So bias, activation and residual end
up in the product before them. Reductions along one length join in the same way, with the maps on
their results, which makes one kernel of a softmax or a layer norm however it was spelt.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from stageline.pipeline.kernels.steps import (
    USUAL_AXES,
    Map,
    PackedProduct,
    Producer,
    Product,
    Reduce,
    Routine,
    Slide,
    Step,
    reads,
    writes,
)
from stageline.pipeline.kernels.tensor import Buffer, Tensor

# Qualcomm's driver takes 1,024 bytes of arguments, and is known to crash on more than 128. The
# rest is left for the kernel that the maps are part of.
MAX_ARGUMENTS = 84


@dataclass(eq=False)
class Group:
    """Steps that become one kernel."""

    size: int
    run: int  # within so many neighbours, every tensor has one stride
    head: Producer | Product | PackedProduct | Routine | None = None
    maps: list[Map] = field(default_factory=list)
    length: int = 0  # the length of the rows that it reduces
    values: list[Tensor] = field(default_factory=list)  # the head's result, then each map's
    stored: list[Tensor] = field(default_factory=list)  # the values that are needed outside
    arguments: int = 0  # the most that the maps take

    @property
    def steps(self) -> list[Step]:
        return [self.head, *self.maps] if self.head else [*self.maps]

    @property
    def reads(self) -> list[Tensor]:
        """What it loads from memory."""
        return [x for step in self.steps for x in reads(step) if x not in self.values]

    def admit(self, step: Map) -> bool:
        """Take the step in, if it fits."""
        if isinstance(self.head, Routine):
            return False
        length = step.length if isinstance(step, Reduce) else self.length
        if isinstance(step, Reduce):
            if self.head or self.length not in (0, length):
                return False
        elif step.out.size * length == self.size:
            step = step.repeated(length)
        loads = [x for x in reads(step) if x not in self.values]
        run = math.gcd(self.run, *(x.shape[-1] for x in [step.out, *loads]))
        row = length or 1
        if isinstance(self.head, Product | PackedProduct):
            row = self.head.out.shape[-1]
        arguments = self.arguments + _count_arguments(step, loads)
        if self.values and (
            step.out.size != self.size
            or run % row
            or arguments > MAX_ARGUMENTS
            or len(loads) == len(reads(step))
            or any(x.buffer is value.buffer for x in loads for value in self.values)
        ):
            return False
        self.run, self.length, self.arguments = run, length, arguments
        self.maps.append(step)
        self.values.append(step.out)
        return True


def fuse(steps: Iterable[Step], outputs: Iterable[Tensor]) -> list[Group]:
    """The groups, in an order in which they can run."""
    clock = count()
    time: dict[Group, int] = {}
    writers: defaultdict[Buffer, list[Group]] = defaultdict(list)
    awaited: set[Group] = set()  # another group reads what these write, so they cannot be put off
    needed = {tensor.buffer for tensor in outputs}

    def candidates(step: Step) -> Iterator[tuple[Group, bool]]:
        """The groups that the step could join, and whether each would have to run later for it."""
        before = dict.fromkeys(group for x in reads(step) for group in writers[x.buffer])
        last = max(before, key=time.__getitem__, default=None)
        for group in sorted(before, key=lambda group: (group.head is None, -time[group])):
            if group is last or group not in awaited:
                yield group, group is not last

    for step in steps:
        joined = (g for g in candidates(step) if isinstance(step, Map) and g[0].admit(step))
        group, later = next(joined, None) or (_start(step), True)
        if later:
            time[group] = next(clock)
        for x in reads(group.steps[-1]):
            if x not in group.values:
                needed.add(x.buffer)
                awaited.update(writers[x.buffer])
        for x in writes(step):
            writers[x.buffer].append(group)

    for group in time:
        group.stored = [value for value in group.values if value.buffer in needed]
    # A producer may be there only to check indices.
    return sorted((group for group in time if group.stored or group.head), key=time.__getitem__)


def _start(step: Step) -> Group:
    if isinstance(step, Routine):
        return Group(size=0, run=0, head=step)
    size = step.out.size
    if isinstance(step, Map):
        group = Group(size, run=size)
        group.admit(step)
        return group
    run = step.run if isinstance(step, Producer) else size
    group = Group(size, run, step, values=[Tensor.whole(step.out.buffer, [size])])
    if isinstance(step, Product) and step.window:  # further axes take from the maps' share
        group.arguments = max(len(step.window.slides) - USUAL_AXES, 0) * len(Slide._fields)
    return group


def _count_arguments(step: Map, loads: list[Tensor]) -> int:
    """A tensor takes two for its address, and at most two for each axis."""
    tensors = sum(2 if x.strides == (1,) else 1 + 2 * x.rank for x in [step.out, *loads])
    return tensors + len(step.operands) - len(reads(step))
