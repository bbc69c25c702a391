"""A slot: the shared memory that holds one request's tensors, from admission to its answer.

    | a flag | a note | each region's sizes | an entry for each tensor | region 0 | region 1 ...

A region has one writer at a time, and the ticket is the proof, so no lock guards it.

                                 .--ticket--> stage 1, in region 0 --.
    free --> front --> stage 0 --+                                   +--> stage 3 --> front --> free
                                 '--ticket--> stage 2, in region 1 --'

A stage reads its inputs where they lie and adds its outputs, so a tensor that skips stages is
never copied. It spares its inputs and the request's, so it can always be run again.

Most requests are laid out like the one before. They get the very same views again, which saves
making them, and tells a stage that what it has bound to them still holds.
"""

import math
import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from stageline.common.arrays import (
    MAX_RANK,
    STRINGS,
    WIRE_CODES,
    WIRE_DTYPES,
    Array,
    DType,
    Shape,
    pack_strings,
    type_of,
    unpack_strings,
)
from stageline.pipeline.stages.stage import TensorLayout
from stageline.pipeline.worker.linux import growing_memory, map_shared
from stageline.pipeline.worker.region import MAX_BYTES, SIZES, Region, place, round_up

_NOTE = slice(8, 128)
_ENTRY = struct.Struct("5Q")  # region, offset, bytes, type, rank; then the shape
_SHAPES = [struct.Struct(f"{rank}Q") for rank in range(MAX_RANK + 1)]
_ENTRY_BYTES = _ENTRY.size + _SHAPES[MAX_RANK].size
_BYTE = np.dtype(np.uint8)
_layout, _has_strings = attrgetter("dtype", "shape"), attrgetter("dtype.hasobject")


class _Reserved(NamedTuple):
    """The places that were last given out in a region."""

    asked: object
    span: slice  # of the head: the regions' sizes, and the entries that were read or written
    head: bytes  # what that held afterwards. While it does, there is nothing to do again
    views: list[Array]


class Slot:
    """One process's view of a slot."""

    def __init__(self, fd: int, tensors: int, regions: int = 1) -> None:
        self.fd = fd
        self.away: dict[int, object] = {}  # in the front process: the tensors that Ray has
        self._directory, size = _NOTE.stop + regions * SIZES.size, _head_size(tensors, regions)
        self._head = map_shared(fd, 0, size)
        self.note = memoryview(self._head)[_NOTE]  # in a worker's own slot: its latest ticket
        sizes = memoryview(self._head)[_NOTE.stop :]
        self._regions = [
            Region(fd, size + i * MAX_BYTES, sizes[i * SIZES.size :][: SIZES.size])
            for i in range(regions)
        ]
        self._reserved = [_Reserved(None, slice(0), b"", [])] * regions
        self._views: dict[int, tuple[bytes, Array]] = {}  # by tensor, each with its entry

    @classmethod
    def create(cls, tensors: int, regions: int = 1) -> Self:
        """A memfd has no name to leak, and a container's small /dev/shm does not limit it."""
        fd = growing_memory("stageline-slot")  # reading past a shrunken end is a bus error
        try:
            os.posix_fallocate(fd, 0, _head_size(tensors, regions))
            return cls(fd, tensors, regions)
        except BaseException:
            os.close(fd)
            raise

    @property
    def withdrawn(self) -> bool:
        """Whether nobody wants the result. The workers' parent sets it, whoever has a ticket."""
        return bool(self._head[0])

    @withdrawn.setter
    def withdrawn(self, value: bool) -> None:
        self._head[0] = value

    def read(self, tensor: int) -> Array:
        """A view that is valid only while the caller owns the slot."""
        at = self._directory + tensor * _ENTRY_BYTES
        entry = self._head[at : at + _ENTRY_BYTES]
        known = self._views.get(tensor)
        if known and known[0] == entry:
            return known[1]
        region, offset, size, code, rank = _ENTRY.unpack_from(entry)
        shape = _SHAPES[rank].unpack_from(entry, _ENTRY.size)
        memory = self._regions[region].reach(offset + size)
        if (dtype := WIRE_DTYPES[code]) in STRINGS:
            return unpack_strings(memory[offset : offset + size], dtype, shape)
        view: Array = np.ndarray(shape, dtype, memory, offset)
        self._views[tensor] = entry, view
        return view

    def reserve(
        self,
        tensors: Sequence[int],
        layouts: Sequence[TensorLayout],
        keep: Sequence[int],
        region: int = 0,
    ) -> list[Array]:
        """Views for the caller to fill. They may lie over any tensor that is not in `keep`."""
        asked, span, head, views = self._reserved[region]
        if asked != (tensors, layouts, keep) or self._head[span] != head:
            views = self._place(tensors, layouts, keep, region)
            span = slice(_NOTE.stop, self._at(max([*tensors, *keep], default=0) + 1))
            self._reserved[region] = _Reserved(
                (tensors, layouts, keep), span, self._head[span], views
            )
        return views

    def reserve_packed(
        self,
        tensors: Sequence[int],
        stored: Sequence[tuple[DType, Shape, int]],
        keep: Sequence[int],
        region: int = 0,
    ) -> list[Array]:
        """Likewise, given each one's bytes too. The view of strings is of their packed bytes."""
        layouts = [(_BYTE, (size,)) if d.kind in "OS" else (d, shape) for d, shape, size in stored]
        views = self.reserve(tensors, layouts, keep, region)
        for tensor, (dtype, shape, _) in zip(tensors, stored, strict=True):
            if dtype.kind in "OS":
                where, entry = self._describe(tensor, self._extent(tensor), (dtype, shape))
                self._head[where] = entry
        return views

    def write(
        self, tensors: Sequence[int], arrays: Sequence[Array], keep: Sequence[int], region: int = 0
    ) -> None:
        if any(map(_has_strings, arrays)):
            contents = [
                np.frombuffer(pack_strings(a), _BYTE) if _has_strings(a) else a for a in arrays
            ]
            stored = [
                (type_of(a), a.shape, c.nbytes) for a, c in zip(arrays, contents, strict=True)
            ]
            views = self.reserve_packed(tensors, stored, keep, region)
        else:
            contents = list(arrays)
            views = self.reserve(tensors, list(map(_layout, arrays)), keep, region)
        for view, content in zip(views, contents, strict=True):
            view[...] = content

    def bytes_of(self, tensors: Iterable[int]) -> int:
        return sum([self._extent(tensor)[2] for tensor in tensors])

    def trim(self) -> None:
        for region in self._regions:
            region.trim()

    def empty(self) -> None:
        """Give back every page of data."""
        for region in self._regions:
            region.empty()

    def close(self) -> None:
        os.close(self.fd)
        del self._head, self.note, self._regions, self._views, self._reserved

    def _place(
        self,
        tensors: Sequence[int],
        layouts: Sequence[TensorLayout],
        keep: Sequence[int],
        region: int,
    ) -> list[Array]:
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in layouts]
        taken = [(start, size) for its, start, size in map(self._extent, keep) if its == region]
        offsets, end = place(sizes, taken)
        entries = [
            self._describe(tensor, (region, offset, size), layout)
            for tensor, offset, size, layout in zip(tensors, offsets, sizes, layouts, strict=True)
        ]
        self._regions[region].back(end)
        memory = self._regions[region].reach(end)
        for where, entry in entries:
            self._head[where] = entry
        return [
            np.ndarray(shape, dtype, memory, offset)
            for (dtype, shape), offset in zip(layouts, offsets, strict=True)
        ]

    def _at(self, tensor: int) -> int:
        return self._directory + tensor * _ENTRY_BYTES

    def _extent(self, tensor: int) -> tuple[int, ...]:
        """Its region, offset and bytes."""
        return _ENTRY.unpack_from(self._head, self._at(tensor))[:3]

    def _describe(
        self, tensor: int, extent: tuple[int, ...], layout: TensorLayout
    ) -> tuple[slice, bytes]:
        """A tensor's entry, and its place in the directory."""
        dtype, shape = layout
        if (rank := len(shape)) > MAX_RANK:
            raise ValueError(f"a tensor has {rank} dimensions; the limit is {MAX_RANK}")
        entry = _ENTRY.pack(*extent, WIRE_CODES[dtype], rank) + _SHAPES[rank].pack(*shape)
        return slice(self._at(tensor), self._at(tensor) + len(entry)), entry


def _head_size(tensors: int, regions: int) -> int:
    return round_up(_NOTE.stop + regions * SIZES.size + tensors * _ENTRY_BYTES, mmap.PAGESIZE)
