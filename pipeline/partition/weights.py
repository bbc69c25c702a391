"""Reads an ONNX file without reading its weights.

Parsing a model whole takes twice its size in memory. So the file's protobuf fields are walked
first, and each large weight is replaced by a reference to where it lies in the file.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx

# Smaller tensors may be shapes, axes or the sizes of a Split, whose values inference has to see.
SMALL_BYTES = 16 << 10

_TO_WEIGHTS = (7, 5, 9)  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def load_lean(path: Path) -> onnx.ModelProto:
    """Raises ValueError or protobuf's DecodeError if the file is no protobuf message."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        lean = _strip(data, range(len(data)), _TO_WEIGHTS, path.name)
    return onnx.load_model_from_string(lean)


def _strip(data: mmap.mmap, message: range, route: tuple[int, ...], file: str) -> bytes:
    """A message's bytes, with the field at the end of `route` made external where it is large."""
    kept, reference = [], b""
    for number, field, content in _fields(data, message):
        if number != route[0] or len(content) <= SMALL_BYTES:
            kept.append(data[field.start : field.stop])
        elif route[1:]:
            inner = _strip(data, content, route[1:], file)
            kept += [_varint(number << 3 | _BYTES), _varint(len(inner)), inner]
        else:
            where = {"location": file, "offset": content.start, "length": len(content)}
            entries = (onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in where.items())
            external = onnx.TensorProto(data_location="EXTERNAL", external_data=entries)
            reference = external.SerializeToString()
    return b"".join([*kept, reference])  # last, to override a `data_location` that was given


def _fields(data: mmap.mmap, message: range) -> Iterator[tuple[int, range, range]]:
    """Each field's number, where all of it lies, and where its content lies."""
    start = message.start
    while start < message.stop:
        tag, at = _read_varint(data, start)
        if tag & 7 == _BYTES:
            size, at = _read_varint(data, at)
        elif tag & 7 == _VARINT:
            size = _read_varint(data, at)[1] - at
        elif tag & 7 in (_FIXED64, _FIXED32):
            size = 8 if tag & 7 == _FIXED64 else 4
        else:
            raise ValueError(f"no field starts at byte {start}")
        if at + size > message.stop:
            raise ValueError(f"the field at byte {start} is cut short")
        yield tag >> 3, range(start, at + size), range(at, at + size)
        start = at + size


def _read_varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, start + i + 1
    raise ValueError(f"no number starts at byte {start}")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
