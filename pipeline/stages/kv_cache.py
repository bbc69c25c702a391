"""The keys and values that one stage of a decoder keeps for its sequences.

On the host, each tensor is one array, [rows, heads, context, head_size], in which a sequence has a
row. It is address space alone: a page is resident from the first token written to it until its row
is freed. For those on a GPU, see `kernels/cache.py`.
"""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stageline.common.arrays import Array
from stageline.pipeline.core.state import CacheTensor
from stageline.pipeline.stages.step import Row, StateLost

_NO_RESERVE = 0x4000  # MAP_NORESERVE, which Python names only from 3.13 on


class _Buffer:
    """The memory of one tensor."""

    def __init__(self, tensor: CacheTensor, rows: int, context: int) -> None:
        shape = rows, tensor.heads, context, tensor.head_size
        self._row_bytes = context * tensor.token_bytes
        self._map = mmap.mmap(-1, rows * self._row_bytes, mmap.MAP_PRIVATE | _NO_RESERVE)
        self.array: Array = np.ndarray(shape, tensor.dtype, self._map)
        with suppress(OSError):  # the kernel has no huge pages
            self._map.madvise(mmap.MADV_NOHUGEPAGE)  # one token would make a whole head resident

    def clear(self, row: int) -> None:
        start = math.ceil(row * self._row_bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        end = (row + 1) * self._row_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            self._map.madvise(mmap.MADV_DONTNEED, start, end - start)

    def swap(self, longer: int, many: int, shorter: int, few: int) -> None:
        spare = self.array[shorter, :, :few].copy()
        self.array[shorter, :, :many] = self.array[longer, :, :many]
        self.clear(longer)
        self.array[longer, :, :few] = spare


class CacheIndex:
    """What one stage's cache holds, wherever that lies. Sequences are known by their places."""

    def __init__(self, rows: int, token_bytes: int) -> None:
        self._token_bytes = token_bytes
        self._lengths, self.stamps = [0] * rows, [0] * rows

    @property
    def bytes(self) -> int:
        return sum(self._lengths) * self._token_bytes

    def begin(self, rows: Sequence[Row]) -> None:
        """Raises StateLost. The bases are written over, so they are gone even if the step fails."""
        if any(row.base and row.base != self.stamps[row.place] for row in rows):
            raise StateLost
        for row in rows:
            self.stamps[row.place] = 0
            if not row.base and self._lengths[row.place]:
                self.free(row.place)

    def commit(self, rows: Sequence[Row], count: int) -> None:
        for row in rows:
            self._lengths[row.place], self.stamps[row.place] = row.past + count, row.stamp

    def free(self, place: int) -> None:
        self._lengths[place] = self.stamps[place] = 0


class KvCache(CacheIndex):
    """A cache in the host's memory."""

    def __init__(self, tensors: Sequence[CacheTensor], rows: int, context: int) -> None:
        super().__init__(rows, sum(each.token_bytes for each in tensors))
        self._buffers = [_Buffer(each, rows, context) for each in tensors]
        self._rows = list(range(rows))  # by place

    def free(self, place: int) -> None:
        super().free(place)
        for buffer in self._buffers:
            buffer.clear(self._rows[place])

    def line_up(self, rows: Sequence[Row], first: int) -> range:
        """Where they lie side by side, in order. Unless they do already, that is from `first` on.

        A group's members seldom change, so most steps move nothing.
        """
        now = [self._rows[row.place] for row in rows]
        if now == [*(span := range(now[0], now[0] + len(now)))]:
            return span
        for at, row in enumerate(rows, first):
            if self._rows[row.place] != at:
                self._swap(row.place, self._rows.index(at))
        return range(first, first + len(rows))

    def views(self, span: range) -> list[Array]:
        return [buffer.array[span.start : span.stop] for buffer in self._buffers]

    def padded(self, rows: Sequence[Row], ends: Sequence[int], width: int) -> list[Array]:
        """Copies of the pasts, among zeros, in which row i's ends at position `ends[i]`."""
        pasts = []
        for array in (buffer.array for buffer in self._buffers):
            past = np.zeros((len(rows), array.shape[1], width, array.shape[3]), array.dtype)
            for own, row, end in zip(past, rows, ends, strict=True):
                own[:, end - row.past : end] = array[self._rows[row.place], :, : row.past]
            pasts.append(past)
        return pasts

    def append(
        self, rows: Sequence[Row], ends: Sequence[int], count: int, presents: Sequence[Array]
    ) -> None:
        """Keep the `count` new tokens that follow the pasts of `padded`."""
        for buffer, present in zip(self._buffers, presents, strict=True):
            for own, row, end in zip(present, rows, ends, strict=True):
                new = own[:, end : end + count]
                buffer.array[self._rows[row.place], :, row.past : row.past + count] = new

    def _swap(self, *places: int) -> None:
        rows, lengths = self._rows, self._lengths
        short, long = sorted(places, key=lengths.__getitem__)
        for buffer in self._buffers:
            buffer.swap(rows[long], lengths[long], rows[short], lengths[short])
        rows[short], rows[long] = rows[long], rows[short]
