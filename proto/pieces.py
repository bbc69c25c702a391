"""Large tensors' data, which follows their message in pieces.

gRPC copies a message several times on its way, each time into new memory. A piece's copies stay in
the processor's cache, and in pages that malloc has at hand. The last is into the tensor's array.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from stageline.common.arrays import Array
from stageline.common.errors import InputError
from stageline.common.wire import BYTES, read_varint, varint
from stageline.proto import pipeline_pb2 as pb

PIECE_BYTES = 1 << 20

_TAG = varint(pb.Result.PIECE_FIELD_NUMBER << 3 | BYTES)  # which is the same in every message


def cut(arrays: Iterable[Array]) -> Iterator[bytes]:
    """The messages that hold these rows of bytes."""
    for data in arrays:
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES].data
            yield b"".join((_TAG, varint(len(piece)), piece))


def gather(size: int, messages: Iterator[bytes]) -> Array:
    """One tensor's data, as a row of bytes. It takes memory only as the pieces arrive."""
    data, filled = np.empty(size, np.uint8), 0
    while filled < size:
        piece = _piece_in(next(messages, b""))
        if not 0 < len(piece) <= size - filled:
            raise InputError(
                f"a tensor lacks {size - filled:,} of its `piecewise_bytes`, so the next message "
                "must have a `piece` of at most that size, and nothing else"
            )
        data[filled : filled + len(piece)] = piece
        filled += len(piece)
    return data


def refuse_stray_piece(request: pb.InferRequest | pb.StreamRequest) -> None:
    """If it counted as a request, every later one would get the answer to another."""
    if request.piece:
        raise InputError(
            "a message has a `piece`, but no tensor lacks any of its `piecewise_bytes`"
        )


def _piece_in(message: bytes) -> Array:
    """Empty unless the message is just that. Protobuf's parser would copy it twice."""
    try:
        size, start = read_varint(message, len(_TAG))
    except ValueError:
        size = start = 0
    is_piece = message.startswith(_TAG) and start + size == len(message)
    return np.frombuffer(message, np.uint8)[start if is_piece else len(message) :]
