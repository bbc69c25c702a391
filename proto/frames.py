"""Results and a stream's requests, written straight to the bytes of their messages.

Protobuf's own way copies a tensor four times, and this once. The numbers are `pipeline.proto`'s.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from stageline.proto import pipeline_pb2 as pb
from stageline.proto.arrays import CODES, Array, DType, Shape, pack_strings
from stageline.proto.errors import StagelineError
from stageline.proto.messages import check_sendable
from stageline.proto.result import Result
from stageline.proto.status import write_error
from stageline.proto.stream import Answer, result_of
from stageline.proto.wire import BYTES, VARINT, varint

MAX_SHARED = 64 << 10  # beyond this, sharing a message saves less than the extra copy costs

_ID = varint(pb.Result.ID_FIELD_NUMBER << 3 | VARINT)


class Frame:
    """A message in parts, which may still be the arrays themselves."""

    __slots__ = ("_parts", "size")

    def __init__(self, start: bytes = b"") -> None:
        self._parts: list[Any] = [start]
        self.size = len(start)

    def add_tensors(self, field: int, arrays: Iterable[tuple[str, Array]]) -> "Frame":
        for name, array in arrays:
            strings = array.dtype.hasobject
            data = np.frombuffer(pack_strings(array), np.uint8) if strings else array.ravel()
            head = _tensor_head(field, name, array.dtype, array.shape, data.nbytes)
            self._parts += head, data
            self.size += len(head) + data.nbytes
        return self

    def nest(self, field: int) -> "Frame":
        """Become a message that has what this one was in `field`."""
        head = _field_head(field, self.size)
        self._parts.insert(0, head)
        self.size += len(head)
        return self

    def join(self) -> bytes:
        return b"".join(self._parts)


def write_request(inputs: Iterable[tuple[str, Array]], shared: bool) -> bytes:
    """A StreamRequest. Shared ones can be joined to one, as can shared responses."""
    frame = Frame().add_tensors(pb.StreamRequest.INPUTS_FIELD_NUMBER, inputs)
    return (frame.nest(pb.StreamRequest.SHARED_FIELD_NUMBER) if shared else frame).join()


def write_response(answer: Answer, shared: bool) -> bytes:
    try:
        frame = _result(result_of(answer)).nest(pb.StreamResponse.RESULT_FIELD_NUMBER)
    except StagelineError as error:
        frame = Frame(pb.StreamResponse(error=write_error(error)).SerializeToString())
    return (frame.nest(pb.StreamResponse.SHARED_FIELD_NUMBER) if shared else frame).join()


def write_result(result: Result) -> bytes:
    return _result(result).join()


def _result(result: Result) -> Frame:
    check_sendable(result.id, result)
    outputs = zip(result.keys(), result, strict=True)
    return Frame(_ID + varint(result.id)).add_tensors(pb.Result.OUTPUTS_FIELD_NUMBER, outputs)


@lru_cache(1024)
def _tensor_head(field: int, name: str, dtype: DType, shape: Shape, size: int) -> bytes:
    head = pb.Tensor(
        name=name, dtype=pb.DataType.Name(CODES[dtype]), shape=shape
    ).SerializeToString()
    head += _field_head(pb.Tensor.DATA_FIELD_NUMBER, size)
    return _field_head(field, len(head) + size) + head


@lru_cache(1024)
def _field_head(field: int, size: int) -> bytes:
    return varint(field << 3 | BYTES) + varint(size)
