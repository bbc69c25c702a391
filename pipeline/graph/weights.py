"""Reads an ONNX file without reading its weights.

Parsing a model whole takes twice its size in memory. So the file's protobuf fields are walked
first, and each large weight is replaced by a reference to where it lies in the file.
"""

import mmap
from pathlib import Path

import onnx

from stageline.common.wire import BYTES, fields, varint

# Smaller tensors may be shapes, axes or the sizes of a Split, whose values inference has to see.
SMALL_BYTES = 16 << 10

_TO_WEIGHTS = (7, 5, 9)  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data


def load_lean(path: Path) -> onnx.ModelProto:
    """Raises ValueError or protobuf's DecodeError if the file is no protobuf message."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        lean = _strip(data, range(len(data)), _TO_WEIGHTS, path.name)
    return onnx.load_model_from_string(lean)


def _strip(data: mmap.mmap, message: range, route: tuple[int, ...], file: str) -> bytes:
    """A message's bytes, with the field at the end of `route` made external where it is large."""
    kept, reference = [], b""
    for number, field, content in fields(data, message):
        if number != route[0] or len(content) <= SMALL_BYTES:
            kept.append(data[field.start : field.stop])
        elif route[1:]:
            inner = _strip(data, content, route[1:], file)
            kept += [varint(number << 3 | BYTES), varint(len(inner)), inner]
        else:
            where = {"location": file, "offset": content.start, "length": len(content)}
            entries = (onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in where.items())
            external = onnx.TensorProto(data_location="EXTERNAL", external_data=entries)
            reference = external.SerializeToString()
    return b"".join([*kept, reference])  # last, to override a `data_location` that was given
