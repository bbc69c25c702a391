"""Looks through a protobuf message's bytes without parsing it, which would copy and expand them."""

import mmap
from collections.abc import Iterator
from typing import Any

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

Data = bytes | mmap.mmap

_DATA = ("_contents", "GenerateRequest.text", "GenerateRequest.ids", "ChatMessage.content")


def fields(data: Data, message: range) -> Iterator[tuple[int, range, range]]:
    """Each field's number, where all of it lies, and where its content lies. Raises ValueError."""
    start = message.start
    while start < message.stop:
        tag, at = read_varint(data, start)
        if tag & 7 == BYTES:
            size, at = read_varint(data, at)
        elif tag & 7 == VARINT:
            size = read_varint(data, at)[1] - at
        elif tag & 7 in (FIXED64, FIXED32):
            size = 8 if tag & 7 == FIXED64 else 4
        else:
            raise ValueError(f"no field starts at byte {start}")
        if at + size > message.stop:
            raise ValueError(f"the field at byte {start} is cut short")
        yield tag >> 3, range(start, at + size), range(at, at + size)
        start = at + size


def outline(data: Data, message: range, kind: Any) -> Iterator[int]:
    """The sizes of a message's parts, by its descriptor, less the data of tensors and prompts.

    That is in `bytes` fields, or in those of `_DATA`. Parsed, it takes up to eight times its size,
    and anything else thirty times.
    """
    for number, field, content in fields(data, message):
        known = kind.fields_by_number.get(number)
        if known and known.message_type:
            yield len(field) - len(content)
            yield from outline(data, content, known.message_type)
        else:
            is_data = known and (known.type == known.TYPE_BYTES or known.full_name.endswith(_DATA))
            yield len(field) - (len(content) if is_data else 0)


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def read_varint(data: Data, start: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, start + i + 1
    raise ValueError(f"no number starts at byte {start}")
