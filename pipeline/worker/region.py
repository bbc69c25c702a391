"""A region: the part of a slot's data that has one writer at a time."""

import mmap
import os
import struct
import sys
from bisect import bisect_left, insort
from collections.abc import Iterable

from stageline.pipeline.worker.linux import map_shared

MAX_BYTES = 8 << 30  # and so far apart do regions lie in a slot's file, which is sparse
SIZES = struct.Struct("2Q")  # the bytes that have pages, and the most used since the last `trim`

_LARGE = 4 << 20  # a region this large gives its pages back once requests have become small again
_ALIGNMENT = 64


class Region:
    """One process's view of a region. Its offsets count from `start`, which is one in the file."""

    def __init__(self, fd: int, start: int, sizes: memoryview) -> None:
        self.start = start
        self._fd, self._sizes = fd, sizes
        self._map: mmap.mmap | None = None

    def reach(self, end: int) -> mmap.mmap:
        # A grown region is mapped again, never resized or closed: that would pull the memory from
        # under existing views. The old mapping goes when its last view does.
        if (memory := self._map) is None or end > len(memory):
            size = max(end, SIZES.unpack(self._sizes)[0], 1)
            self._map = memory = map_shared(self._fd, self.start, size)
        return memory

    def back(self, end: int) -> None:
        """Allocate pages before they are written, so that running out is an error, not a signal."""
        backed, used = SIZES.unpack(self._sizes)
        if end > backed:
            try:
                os.posix_fallocate(self._fd, self.start, backed := round_up(end, mmap.PAGESIZE))
            except OSError as error:
                raise MemoryError(f"no shared memory for {end:,} bytes: {error}") from error
        if end > used:
            SIZES.pack_into(self._sizes, 0, backed, end)

    def trim(self) -> None:
        """Give back what large requests left, if all since the last call needed far less."""
        backed, used = SIZES.unpack(self._sizes)
        SIZES.pack_into(self._sizes, 0, backed, 0)
        if backed > max(_LARGE, 4 * used):
            self.empty()

    def empty(self) -> None:
        if backed := SIZES.unpack(self._sizes)[0]:
            self.reach(backed).madvise(mmap.MADV_REMOVE, 0, backed)
            SIZES.pack_into(self._sizes, 0, 0, 0)


def place(sizes: Iterable[int], taken: Iterable[tuple[int, int]]) -> tuple[list[int], int]:
    """An offset for each size, in the smallest gap that fits it, and the end of them all."""
    gaps, last = [], 0
    for start, size in sorted(taken):
        gaps.append((start - last, last))
        last = max(last, round_up(start + size, _ALIGNMENT))
    gaps = [*sorted(gaps), (sys.maxsize, last)]
    offsets, end = [], 0
    for size in sizes:
        room, offset = gaps.pop(min(bisect_left(gaps, (size, 0)), len(gaps) - 1))
        if (end := max(end, offset + size)) >= MAX_BYTES:
            raise MemoryError(f"its tensors need {end:,} bytes; the limit is {MAX_BYTES:,}")
        needed = round_up(size, _ALIGNMENT)
        insort(gaps, (room - needed, offset + needed))
        offsets.append(offset)
    return offsets, end


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
