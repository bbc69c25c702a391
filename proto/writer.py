"""Messages that hold tensors, written straight to their bytes.

Protobuf's own way copies a tensor four times, and this once. The numbers are `pipeline.proto`'s.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import Message

from stageline.common.arrays import WIRE_CODES, Array, DType, Shape, pack_strings, type_of
from stageline.common.errors import StagelineError
from stageline.common.result import Result
from stageline.common.stream import Answer, result_of
from stageline.common.wire import BYTES, VARINT, varint
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.messages import check_sendable
from stageline.proto.pieces import PIECE_BYTES, cut
from stageline.proto.status import write_error

MAX_SHARED = 64 << 10  # beyond this, sharing a message saves less than the extra copy costs

Named = Iterable[tuple[str, Array]]

_ID = varint(pb.Result.ID_FIELD_NUMBER << 3 | VARINT)


class MessageWriter:
    """A message in parts: bytes that follow from its layout, and arrays that may be anything.

    With `in_pieces`, large tensors are left out of it, and `messages` has them follow it.
    """

    __slots__ = ("apart", "parts", "size")

    def __init__(self, *parts: Any) -> None:
        self.parts, self.size = list(parts), sum(map(len, parts))
        self.apart: list[Array] = []

    @classmethod
    def of(
        cls, rest: Message, field: str, arrays: Named, in_pieces: bool = False
    ) -> "MessageWriter":
        """Any message: the `rest` of it, with the arrays as the tensors in `field`."""
        number = rest.DESCRIPTOR.fields_by_name[field].number
        return cls(rest.SerializeToString())._add_tensors(number, arrays, in_pieces)

    @classmethod
    def of_request(cls, inputs: Named, shared: bool, in_pieces: bool = False) -> "MessageWriter":
        """A StreamRequest. Shared ones can be joined to one, as can shared responses."""
        writer = cls()._add_tensors(pb.StreamRequest.INPUTS_FIELD_NUMBER, inputs, in_pieces)
        return writer.nest(pb.StreamRequest.SHARED_FIELD_NUMBER) if shared else writer

    @classmethod
    def of_response(cls, answer: Answer, shared: bool, in_pieces: bool = False) -> "MessageWriter":
        try:
            writer = cls.of_result(result_of(answer), in_pieces)
            writer.nest(pb.StreamResponse.RESULT_FIELD_NUMBER)
        except StagelineError as error:
            writer = cls(pb.StreamResponse(error=write_error(error)).SerializeToString())
        return writer.nest(pb.StreamResponse.SHARED_FIELD_NUMBER) if shared else writer

    @classmethod
    def of_result(cls, result: Result, in_pieces: bool = False) -> "MessageWriter":
        check_sendable(result.id, result)
        writer = cls(_ID, np.frombuffer(varint(result.id), np.uint8))  # an array, as it varies
        outputs = zip(result.keys(), result, strict=True)
        return writer._add_tensors(pb.Result.OUTPUTS_FIELD_NUMBER, outputs, in_pieces)

    def join(self) -> bytes:
        return b"".join(self.parts)

    def messages(self) -> Iterator[bytes]:
        """The message and its pieces. The arrays are read only as these are."""
        yield self.join()
        yield from cut(self.apart)

    def _add_tensors(self, field: int, arrays: Named, in_pieces: bool) -> "MessageWriter":
        for name, array in arrays:
            is_text = array.dtype.hasobject
            data: Any = pack_strings(array) if is_text else np.asarray(array, order="C")
            size = len(data) if is_text else array.nbytes
            is_apart = in_pieces and size > PIECE_BYTES
            head = _tensor_head(field, name, type_of(array), array.shape, size, is_apart)
            self.parts.append(head)
            self.size += len(head)
            if is_apart:
                self.apart.append(np.frombuffer(data, np.uint8))
            else:
                self.parts.append(data)
                self.size += size
        return self

    def nest(self, field: int) -> "MessageWriter":
        """Become a message that has what this one was in `field`."""
        return self.prepend(_field_head(field, self.size))

    def prepend(self, head: bytes) -> "MessageWriter":
        self.parts.insert(0, head)
        self.size += len(head)
        return self


def numbered(arrays: Iterable[Array]) -> list[tuple[str, Array]]:
    """Names for tensors that go by position."""
    return [(str(i), array) for i, array in enumerate(arrays)]


@lru_cache(1024)
def _tensor_head(
    field: int, name: str, dtype: DType, shape: Shape, size: int, is_apart: bool
) -> bytes:
    code: Any = WIRE_CODES[dtype]
    tensor = pb.Tensor(name=name, dtype=code, shape=shape, piecewise_bytes=size if is_apart else 0)
    head = tensor.SerializeToString()
    if is_apart:
        return _field_head(field, len(head)) + head
    head += _field_head(pb.Tensor.DATA_FIELD_NUMBER, size)
    return _field_head(field, len(head) + size) + head


@lru_cache(1024)
def _field_head(field: int, size: int) -> bytes:
    return varint(field << 3 | BYTES) + varint(size)
