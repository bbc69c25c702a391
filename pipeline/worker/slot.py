"""A slot: the shared memory that holds one request's tensors, from admission to its answer.

    | two sizes | two flags | directory: one entry for each tensor of the Plan | data ... |

A slot has one owner at a time, and the ticket is the proof, so no lock guards it.

    free --claim--> front --ticket--> stage 0 --report, ticket--> stage 1 ... --> front --> free

A stage reads its inputs where they lie and adds its outputs, so a tensor that skips stages is
never copied. It spares its inputs and the request's, so it can always be run again.

Most requests are laid out like the one before. They get the very same views again, which saves
making them, and tells a stage that what it has bound to them still holds.
"""

import math
import mmap
import os
import struct
import sys
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from stageline.common.arrays import (
    CODES,
    DTYPES,
    MAX_RANK,
    STRING,
    Array,
    pack_strings,
    unpack_strings,
)
from stageline.pipeline.stages.stage import TensorLayout
from stageline.pipeline.worker.linux import growing_memory, map_whole

MAX_BYTES = 8 << 30

_LARGE = 4 << 20  # a slot this large gives its pages back once requests have become small again
_ALIGNMENT = 64
_SIZES = struct.Struct("2Q")  # the bytes that have pages, and the most used since the last `trim`
_DIRECTORY = 24
_ENTRY = struct.Struct("4Q")  # offset, bytes, type, rank; then the shape
_SHAPES = [struct.Struct(f"{rank}Q") for rank in range(MAX_RANK + 1)]
_ENTRY_BYTES = _ENTRY.size + _SHAPES[MAX_RANK].size


class _Flag:
    """A byte after the sizes."""

    def __init__(self, index: int) -> None:
        self._at = _SIZES.size + index

    def __get__(self, slot: "Slot", _: type) -> bool:
        return bool(slot._map[self._at])

    def __set__(self, slot: "Slot", value: bool) -> None:
        slot._map[self._at] = value


class _Reserved(NamedTuple):
    """The places that were last given out."""

    key: object  # all that decided the places
    entries: list[tuple[slice, bytes]]
    end: int
    views: list[Array]


_NOTHING = _Reserved(None, [], 0, [])


class Slot:
    """One process's view of a slot."""

    withdrawn = _Flag(0)  # nobody wants the result; the front sets it whoever has the ticket
    started = _Flag(1)  # the worker that has the ticket has got to it

    def __init__(self, fd: int, tensors: int) -> None:
        self.fd = fd
        self.away: dict[int, object] = {}  # in the front process: the tensors that are not here
        self._tensors = tensors
        self._data_start = _data_start(tensors)
        self._views: dict[int, tuple[bytes, Array]] = {}  # by tensor, each with its entry
        self._reserved = _NOTHING
        self._map = map_whole(fd)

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
        at = _DIRECTORY + tensor * _ENTRY_BYTES
        entry = self._map[at : at + _ENTRY_BYTES]
        known = self._views.get(tensor)
        if known and known[0] == entry:
            return known[1]
        offset, size, code, rank = _ENTRY.unpack_from(entry)
        shape = _SHAPES[rank].unpack_from(entry, _ENTRY.size)
        self._reach(offset + size)
        if DTYPES[code] is STRING:
            return unpack_strings(self._map[offset : offset + size], shape)
        view: Array = np.ndarray(shape, DTYPES[code], self._map, offset)
        self._views[tensor] = entry, view
        return view

    def reserve(
        self, tensors: Sequence[int], layouts: Sequence[TensorLayout], keep: Sequence[int]
    ) -> list[Array]:
        """Views for the caller to fill. They may lie over any tensor that is not in `keep`."""
        key = tensors, layouts, keep, keep and self._map[_DIRECTORY : _entry(max(keep) + 1)]
        if key != self._reserved.key:
            self._reserved = self._place(key, tensors, layouts, keep)
        _, entries, end, views = self._reserved
        self._back(end)
        for where, entry in entries:
            self._map[where] = entry
        return views

    def write(self, tensors: Sequence[int], arrays: Sequence[Array], keep: Sequence[int]) -> None:
        contents = [
            np.frombuffer(pack_strings(array), np.uint8) if array.dtype.hasobject else array
            for array in arrays
        ]
        views = self.reserve(tensors, [(each.dtype, each.shape) for each in contents], keep)
        for tensor, view, content, array in zip(tensors, views, contents, arrays, strict=True):
            view[...] = content
            if content is not array:
                ((start, end),) = self._extents([tensor])
                where, entry = _describe(tensor, start, end - start, (STRING, array.shape))
                self._map[where] = entry

    def bytes_of(self, tensors: Iterable[int]) -> int:
        return sum([_ENTRY.unpack_from(self._map, _entry(tensor))[1] for tensor in tensors])

    def trim(self) -> None:
        """Give back what large requests left, if all since the last call needed far less."""
        backed, used = _SIZES.unpack_from(self._map)
        _SIZES.pack_into(self._map, 0, backed, 0)
        if backed > max(_LARGE, 4 * used):
            self.empty()

    def empty(self) -> None:
        """Give back every page of data."""
        backed, _ = _SIZES.unpack_from(self._map)
        if backed > self._data_start:
            self._reach(backed)
            self._map.madvise(mmap.MADV_REMOVE, self._data_start, backed - self._data_start)
            _SIZES.pack_into(self._map, 0, 0, 0)

    def close(self) -> None:
        os.close(self.fd)
        del self._map, self._views, self._reserved

    def _place(
        self,
        key: object,
        tensors: Sequence[int],
        layouts: Sequence[TensorLayout],
        keep: Sequence[int],
    ) -> _Reserved:
        """Give each tensor the smallest gap that fits it. The last gap has no end."""
        gaps, last = [], self._data_start
        for start, end in sorted(self._extents(keep)):
            gaps.append((start - last, last))
            last = max(last, _round_up(end, _ALIGNMENT))
        gaps = [*sorted(gaps), (sys.maxsize, last)]
        entries, offsets, end = [], [], 0
        for tensor, (dtype, shape) in zip(tensors, layouts, strict=True):
            size = math.prod(shape) * dtype.itemsize
            room, offset = gaps.pop(min(bisect_left(gaps, (size, 0)), len(gaps) - 1))
            if (end := max(end, offset + size)) > MAX_BYTES:
                raise MemoryError(f"its tensors need {end:,} bytes; the limit is {MAX_BYTES:,}")
            taken = _round_up(size, _ALIGNMENT)
            insort(gaps, (room - taken, offset + taken))
            entries.append(_describe(tensor, offset, size, (dtype, shape)))
            offsets.append(offset)
        self._back(end)
        views: list[Array] = [
            np.ndarray(shape, dtype, self._map, offset)
            for (dtype, shape), offset in zip(layouts, offsets, strict=True)
        ]
        return _Reserved(key, entries, end, views)

    def _extents(self, tensors: Iterable[int]) -> list[tuple[int, int]]:
        entries = [_ENTRY.unpack_from(self._map, _entry(tensor)) for tensor in tensors]
        return [(offset, offset + size) for offset, size, _, _ in entries]

    def _back(self, end: int) -> None:
        """Allocate pages before they are written, so that running out is an error, not a signal."""
        backed, used = _SIZES.unpack_from(self._map)
        if end > backed:
            try:
                os.posix_fallocate(self.fd, 0, backed := _round_up(end, mmap.PAGESIZE))
            except OSError as error:
                raise MemoryError(f"no shared memory for {end:,} bytes: {error}") from error
        if end > used:
            _SIZES.pack_into(self._map, 0, backed, end)
        self._reach(end)

    def _reach(self, end: int) -> None:
        # A grown slot is mapped again, never resized or closed: that would pull the memory from
        # under existing views. The old mapping goes when its last view does.
        if end > len(self._map):
            self._map, self._views, self._reserved = map_whole(self.fd), {}, _NOTHING


def _entry(tensor: int) -> int:
    return _DIRECTORY + tensor * _ENTRY_BYTES


def _describe(tensor: int, offset: int, size: int, layout: TensorLayout) -> tuple[slice, bytes]:
    """A tensor's entry, and its place in the directory."""
    dtype, shape = layout
    if len(shape) > MAX_RANK:
        raise ValueError(f"a tensor has {len(shape)} dimensions; the limit is {MAX_RANK}")
    entry = _ENTRY.pack(offset, size, CODES[dtype], len(shape)) + _SHAPES[len(shape)].pack(*shape)
    return slice(_entry(tensor), _entry(tensor) + len(entry)), entry


def _data_start(tensors: int) -> int:
    return _round_up(_entry(tensors), mmap.PAGESIZE)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
