"""Reads a stream's messages, of which most are laid out like the one before.

Such a message is not parsed, which would copy its tensors twice. If all of its other bytes are as
they were, its tensors lie where they did, and have the names, types and shapes that were checked.
"""

from collections.abc import Iterable
from itertools import starmap

import numpy as np

from stageline.common.arrays import Array, DType, Shape
from stageline.common.errors import StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer
from stageline.common.wire import read_varint
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import read_result
from stageline.proto.status import read_error
from stageline.proto.writer import MessageWriter


class LayoutCache:
    """The layout of the last message that was parsed. At first, no message fits it."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self._size = -1
        self._fixed: list[tuple[bytes, int]] = []  # each with its offset
        self._arrays: list[tuple[Shape, DType, int]] = []

    def store(self, message: MessageWriter, names: Iterable[str], arrays: Iterable[Array]) -> None:
        """Strings and bools are left to the parser, as not all bytes are valid ones."""
        if any(array.dtype.kind in "Ob" for array in arrays):
            return
        self.names, self._size, self._fixed, self._arrays = tuple(names), 0, [], []
        for part in message.parts:
            if isinstance(part, bytes):
                self._fixed.append((part, self._size))
                self._size += len(part)
            else:
                self._arrays.append((part.shape, part.dtype, self._size))
                self._size += part.nbytes

    def views(self, data: bytes) -> list[Array] | None:
        """The arrays in `data`, if it fits the layout."""
        if len(data) != self._size or not all(starmap(data.startswith, self._fixed)):
            return None
        return [np.ndarray(shape, dtype, data, at) for shape, dtype, at in self._arrays]


def read_answers(data: bytes, layout: LayoutCache) -> list[Answer]:
    """The answers in a StreamResponse."""
    if views := layout.views(data):
        id, _ = read_varint(views[0].tobytes(), 0)
        return [Result(id, layout.names, map(np.ndarray.copy, views[1:]))]
    message = pb.StreamResponse.FromString(data)
    first, *more = answers = list(map(_read_answer, message.shared[:] or [message]))
    if isinstance(first, Result) and not more:
        layout.store(MessageWriter.of_response(first, bool(message.shared)), first.keys(), first)
    return answers


def _read_answer(response: pb.StreamResponse) -> Answer:
    if response.HasField("result"):
        return read_result(response.result)
    error = read_error(response.error)
    return error if isinstance(error, StagelineError) else StagelineError(error)
