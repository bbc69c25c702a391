"""Places a program's buffers in one block of memory, reusing what is no longer read."""

from bisect import insort
from collections.abc import Iterable, Sequence

from stageline.pipeline.kernels.program import Program, Work
from stageline.pipeline.kernels.tensor import Buffer, Tensor

_ALIGNMENT = 256


def place(
    launches: Sequence[Work],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    faults: Sequence[str] = (),
) -> Program:
    """`inputs` are written before the first launch, and `outputs` are read after the last."""
    steps = [inputs, *(launch.arguments for launch in launches), outputs]
    uses = [
        [each.buffer for each in step if isinstance(each, Tensor) and each.buffer.is_in_arena]
        for step in steps
    ]
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}

    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []  # these are sorted by offset
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = _first_gap(buffer.size, live, offsets)
                insort(live, buffer, key=offsets.__getitem__)
        live = [buffer for buffer in live if last_use[buffer] > step]
    size = max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
    return Program(launches, inputs, outputs, faults, offsets, size)


def _first_gap(size: int, live: Iterable[Buffer], offsets: dict[Buffer, int]) -> int:
    start = 0
    for buffer in live:
        if start + size <= offsets[buffer]:
            break
        start = max(start, -(-(offsets[buffer] + buffer.size) // _ALIGNMENT) * _ALIGNMENT)
    return start
