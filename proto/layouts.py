"""Reads a stream's messages, of which most are laid out like the one before.

Such a message is not parsed, which would copy its tensors twice. If all of its other bytes are as
they were, its tensors lie where they did, and have the names, types and shapes that were checked.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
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

    def store(
        self, write: Callable[[], MessageWriter], names: Iterable[str], arrays: Iterable[Array]
    ) -> bool:
        """Returns whether it did. Not all bytes are valid strings or bools, so those are parsed."""
        if any(array.dtype.kind in "Ob" for array in arrays):
            return False
        self.names, self._size, self._fixed, self._arrays = tuple(names), 0, [], []
        for part in write().parts:
            if isinstance(part, bytes):
                self._fixed.append((part, self._size))
                self._size += len(part)
            else:
                self._arrays.append((part.shape, part.dtype, self._size))
                self._size += part.nbytes
        return True

    def views(self, data: bytes) -> list[Array] | None:
        """The arrays in `data`, if it fits the layout."""
        if len(data) != self._size or not all(starmap(data.startswith, self._fixed)):
            return None
        return [np.ndarray(shape, dtype, data, at) for shape, dtype, at in self._arrays]


def next_result(messages: Iterator[bytes], layout: LayoutCache) -> Result:
    """The next Result, with its pieces."""
    if views := layout.views(data := next(messages)):
        return _result_in(views, layout)
    result = read_result(pb.Result.FromString(data), messages)
    layout.store(partial(MessageWriter.of_result, result), result.keys(), result)
    return result


def next_answers(messages: Iterator[bytes], layout: LayoutCache) -> list[Answer]:
    """The answers in the next StreamResponse, with its pieces."""
    if views := layout.views(data := next(messages)):
        return [_result_in(views, layout)]
    message = pb.StreamResponse.FromString(data)
    answers = [read_answer(each, messages) for each in message.shared[:] or [message]]
    first, *more = answers
    if isinstance(first, Result) and not more:
        write = partial(MessageWriter.of_response, first, bool(message.shared))
        layout.store(write, first.keys(), first)
    return answers


def _result_in(views: list[Array], layout: LayoutCache) -> Result:
    id, _ = read_varint(views[0].tobytes(), 0)
    return Result(id, layout.names, map(np.ndarray.copy, views[1:]))


def read_answer(
    response: pb.StreamResponse | pb.LatestResponse, following: Iterable[bytes] = ()
) -> Answer:
    if response.HasField("result"):
        return read_result(response.result, following)
    error = read_error(response.error)
    return error if isinstance(error, StagelineError) else StagelineError(error)
