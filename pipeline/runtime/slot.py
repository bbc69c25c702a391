"""A slot: the shared memory that holds one request's tensors, from entrance to exit.

    | bytes backed | two flags | directory: one entry for each tensor of the Plan | data ... |

A slot has one owner at a time, and the ticket is the proof, so no lock guards it.

    free --claim--> caller --ticket--> stage 0 --receipt, ticket--> stage 1 ... --> engine --> free

A stage reads its inputs where they lie and adds its outputs, so a tensor that skips stages is
never copied. It spares its inputs and the request's, so it can always be run again.
"""

import math
import mmap
import os
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import numpy as np

from stageline.pipeline.runtime.linux import growing_memory
from stageline.pipeline.stages.stage import Layout
from stageline.proto.arrays import (
    CODES,
    DTYPES,
    MAX_RANK,
    STRING,
    Array,
    pack_strings,
    unpack_strings,
)

MAX_BYTES = 8 << 30

_LARGE = 32 << 20  # a slot this large gives its pages back once requests have become small again
_ALIGNMENT = 64
_BACKED = struct.Struct("Q")
_DIRECTORY = 16
_ENTRY = struct.Struct("4Q")  # offset, bytes, type, rank; then the shape
_SHAPES = [struct.Struct(f"{rank}Q") for rank in range(MAX_RANK + 1)]
_ENTRY_BYTES = _ENTRY.size + _SHAPES[MAX_RANK].size


class _Flag:
    """A byte after the count of bytes backed."""

    def __init__(self, index: int) -> None:
        self._at = _BACKED.size + index

    def __get__(self, slot: "Slot", _: type) -> bool:
        return bool(slot._map[self._at])

    def __set__(self, slot: "Slot", value: bool) -> None:
        slot._map[self._at] = value


class Slot:
    """One process's view of a slot."""

    withdrawn = _Flag(0)  # nobody wants the result; the engine sets it whoever has the ticket
    started = _Flag(1)  # the worker that has the ticket has got to it

    def __init__(self, fd: int, tensors: int) -> None:
        self.fd = fd
        self.away: dict[int, object] = {}  # in the front process: the tensors that are not here
        self._tensors = tensors
        self._data_start = _data_start(tensors)
        self._map = mmap.mmap(fd, 0)

    @classmethod
    def create(cls, tensors: int) -> Self:
        """A memfd has no name to leak, and a container's small /dev/shm does not limit it."""
        fd = growing_memory("stageline-slot")  # reading past a shrunken end is a bus error
        try:
            os.posix_fallocate(fd, 0, _data_start(tensors))
            return cls(fd, tensors)
        except BaseException:
            os.close(fd)
            raise

    def read(self, tensor: int) -> Array:
        """A view that is valid only while the caller owns the slot."""
        at = _entry(tensor)
        offset, size, code, rank = _ENTRY.unpack_from(self._map, at)
        shape = _SHAPES[rank].unpack_from(self._map, at + _ENTRY.size)
        self._reach(offset + size)
        if DTYPES[code] is STRING:
            return unpack_strings(self._map[offset : offset + size], shape)
        return np.ndarray(shape, DTYPES[code], self._map, offset)

    def reserve(
        self, tensors: Collection[int], layouts: Sequence[Layout], keep: Iterable[int]
    ) -> list[Array]:
        """Views for the caller to fill. They may lie over any tensor that is not in `keep`."""
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in layouts]
        offsets = self._place(tensors, layouts, sizes, keep)
        return [
            np.ndarray(shape, dtype, self._map, offset)
            for (dtype, shape), offset in zip(layouts, offsets, strict=True)
        ]

    def write(self, tensors: Collection[int], arrays: Sequence[Array], keep: Iterable[int]) -> None:
        contents = [
            np.frombuffer(pack_strings(array), np.uint8) if array.dtype == STRING else array
            for array in arrays
        ]
        layouts = [(array.dtype, array.shape) for array in arrays]
        offsets = self._place(tensors, layouts, [content.nbytes for content in contents], keep)
        for content, offset in zip(contents, offsets, strict=True):
            np.ndarray(content.shape, content.dtype, self._map, offset)[...] = content

    def trim(self) -> None:
        """Give back what an unusually large request left, if the last one needed far less."""
        (backed,) = _BACKED.unpack_from(self._map)
        if backed > _LARGE:
            used = max(end for _, end in self._extents(range(self._tensors)))
            if used < backed // 4:
                self.empty()

    def empty(self) -> None:
        """Give back every page of data."""
        (backed,) = _BACKED.unpack_from(self._map)
        if backed > self._data_start:
            self._reach(backed)
            self._map.madvise(mmap.MADV_REMOVE, self._data_start, backed - self._data_start)
            _BACKED.pack_into(self._map, 0, 0)

    def close(self) -> None:
        os.close(self.fd)
        del self._map

    def _place(
        self,
        tensors: Collection[int],
        layouts: Sequence[Layout],
        sizes: Sequence[int],
        keep: Iterable[int],
    ) -> list[int]:
        """Put each tensor in the first gap that fits it, and enter it in the directory."""
        taken = self._extents(keep)
        offsets = []
        for tensor, (dtype, shape), size in zip(tensors, layouts, sizes, strict=True):
            if len(shape) > MAX_RANK:
                raise ValueError(f"a tensor has {len(shape)} dimensions; the limit is {MAX_RANK}")
            offset = self._data_start
            for start, end in sorted(taken):
                if offset + size <= start:
                    break
                offset = max(offset, _round_up(end, _ALIGNMENT))
            self._back(offset + size)
            at = _entry(tensor)
            _ENTRY.pack_into(self._map, at, offset, size, CODES[dtype], len(shape))
            _SHAPES[len(shape)].pack_into(self._map, at + _ENTRY.size, *shape)
            taken.append((offset, offset + size))
            offsets.append(offset)
        return offsets

    def _extents(self, tensors: Iterable[int]) -> list[tuple[int, int]]:
        entries = [_ENTRY.unpack_from(self._map, _entry(tensor)) for tensor in tensors]
        return [(offset, offset + size) for offset, size, _, _ in entries]

    def _back(self, end: int) -> None:
        """Allocate pages before they are written, so that running out is an error, not a signal."""
        if end > _BACKED.unpack_from(self._map)[0]:
            if end > MAX_BYTES:
                raise MemoryError(f"its tensors need {end:,} bytes; the limit is {MAX_BYTES:,}")
            backed = _round_up(end, mmap.PAGESIZE)
            try:
                os.posix_fallocate(self.fd, 0, backed)
            except OSError as error:
                raise MemoryError(f"no shared memory for {end:,} bytes: {error}") from error
            _BACKED.pack_into(self._map, 0, backed)
        self._reach(end)

    def _reach(self, end: int) -> None:
        # A grown slot is mapped again, never resized or closed: that would pull the memory from
        # under existing views. The old mapping goes when its last view does.
        if end > len(self._map):
            self._map = mmap.mmap(self.fd, 0)


def _entry(tensor: int) -> int:
    return _DIRECTORY + tensor * _ENTRY_BYTES


def _data_start(tensors: int) -> int:
    return _round_up(_entry(tensors), mmap.PAGESIZE)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
