"""The bytes of frames, with no socket."""

import io
import struct
from zlib import crc32

import numpy as np
import pytest

from stageline.pipeline.remote.frames import (
    DATA,
    MAX_BYTES,
    MAX_HEADER,
    MAX_TENSORS,
    Frame,
    Stored,
    decode,
)


def forged(layouts=b"", kind=DATA, header_size=0):
    """A frame whose checksums are right, whatever it says."""
    prefix = struct.pack("<4I", kind, len(layouts), header_size, crc32(layouts))
    return io.BytesIO(prefix + struct.pack("<I", crc32(prefix)) + layouts).read


def layout(code, nbytes, *shape):
    return struct.pack(f"<BBQ{len(shape)}Q", len(shape), code, nbytes, *shape)


def test_every_flipped_bit_before_the_data_is_noticed_without_reading_past_the_frame():
    tensors = [np.ones((2, 3), np.float32), np.array(["a"], object)]
    frame = Frame(b"header", tensors)
    data, size = b"".join(frame.parts), frame.size
    assert len(data) == size
    stored = Stored(tensors[0].dtype, (2, 3), 24), Stored(tensors[1].dtype, (1,), 5)
    assert decode(io.BytesIO(data).read) == (DATA, b"header", stored)
    for bit in range(8 * (size - 29)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError, match="damaged"):
            decode((stream := io.BytesIO(damaged)).read)
        assert stream.tell() < size


@pytest.mark.parametrize(
    ("read", "problem"),
    [
        (forged(kind=3), "damaged"),
        (forged(header_size=MAX_HEADER + 1), "a header of 1,048,577 bytes"),
        (forged(layout(2, MAX_BYTES, MAX_BYTES) + layout(2, 1)), "2,147,483,649 bytes are over"),
        (forged(layout(2, 1) * (MAX_TENSORS + 1)), "more tensors"),
        (forged(layout(1, 4, *[1] * 33)), "rank or type"),
        (forged(layout(99, 4)), "rank or type"),
        (forged(layout(1, 4, 1)[:-1]), "rank or type"),
        (forged(layout(1, 23, 2, 3)), "23 bytes for a tensor of shape"),
        (forged(layout(8, 8, 1 << 30)), "8 bytes for a tensor of shape"),
        (forged(layout(1, 0, 0, 1 << 63)), "0 bytes for a tensor of shape"),
    ],
)
def test_a_frame_that_is_too_large_or_makes_no_sense_is_refused(read, problem):
    with pytest.raises(ValueError, match=problem):
        decode(read)


def test_what_passes_the_senders_check_passes_the_receivers():
    byte, most = np.zeros((), np.uint8), np.broadcast_to(np.uint8(0), MAX_BYTES)
    for header, tensors in (bytes(MAX_HEADER), []), (b"", [most]), (b"", [byte] * MAX_TENSORS):
        parts = Frame(header, tensors).parts
        outline = b"".join(part for part in parts if isinstance(part, bytes))
        assert len(decode(io.BytesIO(outline).read)[2]) == len(tensors)
        with pytest.raises(ValueError, match="a link's"):
            Frame(header and header + b"!", [*tensors, byte])
