"""Checks that a stored tensor holds what its shape says, and makes sparse tensors dense."""

import math

import numpy as np
import onnx

from stageline.pipeline.graph.ir import ir

_FIXED_WIDTH = set(ir.DataType) - {ir.DataType.UNDEFINED, ir.DataType.STRING}


def byte_size(tensor: onnx.TensorProto) -> int:
    """How many bytes its shape calls for. Types narrower than a byte are packed."""
    if tensor.data_type not in _FIXED_WIDTH:
        raise ValueError(f"{_label(tensor)} is stored as bytes, which its type does not allow")
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def check_size(tensor: onnx.TensorProto, external_bytes: int | None = None) -> None:
    """Raises ValueError unless the tensor's data fills its shape exactly."""
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"{_label(tensor)} has the shape {list(tensor.dims)}")
    if external_bytes is not None:
        found, wanted, unit = external_bytes, byte_size(tensor), "bytes"
    elif tensor.HasField("raw_data"):
        found, wanted, unit = len(tensor.raw_data), byte_size(tensor), "bytes"
    elif tensor.data_type in onnx.helper.get_all_tensor_dtypes():
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        found, wanted, unit = len(getattr(tensor, field)), _entries(tensor), "entries"
    else:
        return  # ONNX Runtime refuses the type if anything reads the tensor
    if found != wanted:
        spec = f"{ir.DataType(tensor.data_type).name.lower()}{list(tensor.dims)}"
        raise ValueError(f"{_label(tensor)} has {found} {unit}, but {spec} takes {wanted}")


def to_dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Raises ValueError unless each value has one index, inside the shape."""
    values, shape = onnx.numpy_helper.to_array(sparse.values), tuple(sparse.dims)
    dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    if values.size or math.prod(sparse.indices.dims or [0]):
        indices = onnx.numpy_helper.to_array(sparse.indices)
        flat = indices.ndim == 1
        if (
            indices.dtype.kind not in "iu"
            or indices.shape != (values.shape if flat else (*values.shape, len(shape)))
            or ((indices < 0) | (indices >= (dense.size if flat else shape))).any()
        ):
            raise ValueError(
                f"the indices of {_label(sparse.values)} do not place its {values.size} values "
                f"in the shape {list(shape)}"
            )
        dense.flat[indices if flat else np.ravel_multi_index(indices.T, shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _entries(tensor: onnx.TensorProto) -> int:
    """How long its list of numbers or strings has to be."""
    dtype = ir.DataType(tensor.data_type)
    if dtype in _FIXED_WIDTH and dtype.bitwidth in (2, 4):
        return byte_size(tensor)
    return math.prod(tensor.dims) * (2 if dtype.name.startswith("COMPLEX") else 1)


def _label(tensor: onnx.TensorProto) -> str:
    return f"the tensor {tensor.name!r}" if tensor.name else "a tensor without a name"
