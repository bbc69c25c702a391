"""Finds the bytes of a model's external tensors, in files that are the model's own."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo

from stageline.common.errors import ConfigError
from stageline.pipeline.graph.datafile import find_data
from stageline.pipeline.graph.ir import ir
from stageline.pipeline.graph.tensors import byte_size, check_size


def locate(
    path: Path, tensors: Sequence[onnx.TensorProto], fetch_beside: Callable[[str], object]
) -> Iterator[tuple[onnx.TensorProto, ir.ExternalTensor]]:
    """Each tensor with its bytes. Raises ValueError for one that has too few or too many."""
    files = defaultdict(list)
    for tensor in tensors:
        where = ExternalDataInfo(tensor)
        files[where.location].append((tensor, where))
    for location, stored in files.items():
        file = find_data(path, location, fetch_beside)
        size = file.stat().st_size if file.is_file() else -1
        bounds = sorted({size, *(where.offset or 0 for _, where in stored)})
        for tensor, where in stored:
            start, length = where.offset or 0, where.length or byte_size(tensor)
            if size < start + length:
                raise ConfigError(
                    f"{path} keeps the tensor {tensor.name!r} in {file}, which is missing or "
                    "truncated; copy that file too"
                )
            if length and not where.length:
                # It reaches to the next tensor. Only a file with offsets can have padding.
                room = bounds[bisect_right(bounds, start)] - start
                length = room if where.offset is None and len(stored) == 1 else min(length, room)
            check_size(tensor, length)
            dtype, shape = ir.DataType(tensor.data_type), ir.Shape(tensor.dims)
            yield (
                tensor,
                ir.ExternalTensor(file, start, length, dtype, shape=shape, name=tensor.name),
            )
