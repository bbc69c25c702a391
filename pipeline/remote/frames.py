"""The bytes of a frame, the unit in which tensors cross a connection.

    | prefix | its checksum | a layout for each tensor | header | each tensor's data ... |

The prefix holds the frame's kind, the sizes of the layouts and the header, and their checksum.
It has a checksum of its own, so that a damaged size is never waited for. Data has none.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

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
)

MAX_HEADER = 1 << 20
MAX_TENSORS = 1 << 14
MAX_BYTES = 2 << 30  # of all tensors in a frame

# A goodbye's header is the reason. It is the last frame.
DATA, HEARTBEAT, GOODBYE = range(3)

Buffer = Any  # bytes, or a C-contiguous array

_PREFIX = struct.Struct("<4I")  # kind, bytes of layouts, bytes of header, checksum of those two
_CHECKED_PREFIX = struct.Struct("<5I")
_RESIDUE = crc32(bytes(4))  # the CRC of any bytes that end in their own
_LAYOUTS = [struct.Struct(f"<BBQ{rank}Q") for rank in range(MAX_RANK + 1)]  # rank, type, bytes
_MAX_LAYOUTS = MAX_TENSORS * _LAYOUTS[MAX_RANK].size


class Frame:
    """What is sent, as the `parts` to write. The connection does not read the header."""

    __slots__ = ("header", "parts", "size", "tensors")

    def __init__(self, header: bytes, tensors: Sequence[Array] = (), kind: int = DATA) -> None:
        """The tensors are C-contiguous. Raises ValueError if the frame is over a limit."""
        self.header, self.tensors = header, tensors
        layouts, total = [], 0
        data: list[Buffer] = []
        for tensor in tensors:
            code, rank = WIRE_CODES[type_of(tensor)], tensor.ndim
            if tensor.dtype.hasobject:
                data.append(packed := pack_strings(tensor))
                nbytes = len(packed)
            else:
                data.append(tensor)
                nbytes = tensor.nbytes
            layouts.append(_LAYOUTS[rank].pack(rank, code, nbytes, *tensor.shape))
            total += nbytes
        if total > MAX_BYTES or len(header) > MAX_HEADER or len(data) > MAX_TENSORS:
            raise _too_large(len(header), len(data), total)
        body = b"".join(layouts) + header
        prefix = _PREFIX.pack(kind, len(body) - len(header), len(header), crc32(body))
        self.parts = [prefix, crc32(prefix).to_bytes(4, "little"), body, *data]
        self.size = _CHECKED_PREFIX.size + len(body) + total


class Stored(NamedTuple):
    """A tensor that is about to be read. The bytes of strings are those of `pack_strings`."""

    dtype: DType
    shape: Shape
    nbytes: int


class Incoming(NamedTuple):
    """A frame that has come, up to its tensors' data."""

    header: bytes
    tensors: list[Stored]


def decode(read: Callable[[int], bytes]) -> tuple[int, bytes, tuple[Stored, ...]]:
    """The next frame's kind, header and tensors, whose data is left unread. Raises ValueError."""
    prefix = read(_CHECKED_PREFIX.size)
    kind, split, rest, checksum, _ = _CHECKED_PREFIX.unpack(prefix)
    if crc32(prefix) != _RESIDUE or kind > GOODBYE or split > _MAX_LAYOUTS:
        raise ValueError("a frame is damaged")
    if rest > MAX_HEADER:
        raise _too_large(rest, 0, 0)
    body = read(split + rest)
    if crc32(body) != checksum:
        raise ValueError("a frame is damaged")
    return kind, body[split:], (_recall if split < 4096 else _decode_layouts)(body[:split])


def _decode_layouts(data: bytes) -> tuple[Stored, ...]:
    tensors: list[Stored] = []
    at = 0
    while at < len(data) and len(tensors) <= MAX_TENSORS:
        try:
            layout = _LAYOUTS[data[at]]
            _, code, nbytes, *shape = layout.unpack_from(data, at)
            tensors.append(Stored(WIRE_DTYPES[code], tuple(shape), nbytes))
        except (LookupError, struct.error):
            raise ValueError("a frame has a tensor of no known rank or type") from None
        at += layout.size
    if (total := sum(each.nbytes for each in tensors)) > MAX_BYTES or len(tensors) > MAX_TENSORS:
        raise _too_large(0, len(tensors), total)
    for dtype, sizes, nbytes in tensors:
        count = math.prod(sizes)
        fits = nbytes >= 4 * count if dtype in STRINGS else nbytes == count * dtype.itemsize
        if not fits or math.prod(filter(None, sizes)) > MAX_BYTES:  # NumPy refuses even empty ones
            raise ValueError(f"a frame has {nbytes:,} bytes for a tensor of shape {sizes}")
    return tuple(tensors)


_recall = lru_cache(256)(_decode_layouts)  # most frames are laid out like an earlier one


def _too_large(header: int, tensors: int, nbytes: int) -> ValueError:
    if header > MAX_HEADER:
        return ValueError(f"a header of {header:,} bytes is over a link's {MAX_HEADER:,}")
    if tensors > MAX_TENSORS:
        return ValueError(f"there are more tensors than a link's {MAX_TENSORS:,}")
    return ValueError(f"tensors of {nbytes:,} bytes are over a link's {MAX_BYTES:,}")
