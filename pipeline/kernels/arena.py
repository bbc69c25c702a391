"""Places a program's buffers in one block of memory, reusing what is no longer read."""

from bisect import insort
from collections.abc import Iterable, Sequence

from stageline.pipeline.kernels.program import Buffer, Launch, Tensor

_ALIGNMENT = 256


def place(
    launches: Sequence[Launch], before: Iterable[Tensor], after: Iterable[Tensor]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the block.

    `before` are written before the first launch, and `after` are read after the last.
    """
    steps = [before, *(launch.arguments for launch in launches), after]
    uses = [
        [each.buffer for each in step if isinstance(each, Tensor) and each.buffer.data is None]
        for step in steps
    ]
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}

    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []  # by offset
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = _first_gap(buffer.size, live, offsets)
                insort(live, buffer, key=offsets.__getitem__)
        live = [buffer for buffer in live if last_use[buffer] > step]
    return offsets, max((offset + buffer.size for buffer, offset in offsets.items()), default=0)


def _first_gap(size: int, live: Iterable[Buffer], offsets: dict[Buffer, int]) -> int:
    start = 0
    for buffer in live:
        if start + size <= offsets[buffer]:
            break
        start = max(start, -(-(offsets[buffer] + buffer.size) // _ALIGNMENT) * _ALIGNMENT)
    return start
