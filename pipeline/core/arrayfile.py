"""Requests and results as NumPy's `.npy` and `.npz` files."""

import errno
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stageline.common.arrays import BYTES, STRING, Array, type_of
from stageline.common.errors import InputError
from stageline.pipeline.core.atomic import replacing

_SIZED = "bytes", "size"


def load_arrays(file: BinaryIO) -> dict[str, Array]:
    loaded = np.load(file, allow_pickle=False)
    arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else loaded
    return {name: _unsized(array) for name, array in arrays.items()}


def read_arrays(path: Path, inputs: Sequence[str]) -> dict[str, Array]:
    """The arrays in a file, by name. One with no name is for a model that has one input."""
    try:
        with path.open("rb") as file:
            arrays = load_arrays(file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers, str or bytes; "
            "save it with numpy.save or numpy.savez, without dtype=object"
        ) from error
    if list(arrays) != ["arr_0"] or "arr_0" in inputs:
        return arrays
    if len(inputs) != 1:
        raise InputError(
            f"{path} holds one unnamed array, but the model's inputs are {list(inputs)}; "
            "save them by name with numpy.savez"
        )
    return {inputs[0]: arrays["arr_0"]}


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an `.npz` file. `numpy.savez` cannot: it takes an output named `file` for its own."""
    for name, array in arrays.items():
        if type_of(array) == STRING and any(text.endswith("\0") for text in array.flat):
            problem = f"{name!r} has a string that ends in NUL, which NumPy's files cannot hold"
            raise OSError(errno.EILSEQ, problem)
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array))


def _storable(array: Array) -> Array:
    """NumPy drops the NULs at the end of bytes, so any such go with their sizes."""
    if type_of(array) != BYTES:
        return array.astype(str) if array.dtype == STRING else array
    data = array.astype(bytes)
    if not any(each.endswith(b"\0") for each in array.flat):
        return data
    sized = np.empty(array.shape, list(zip(_SIZED, (data.dtype, np.uint64), strict=True)))
    sized["bytes"], sized["size"] = data, np.reshape([*map(len, array.flat)], array.shape)
    return sized


def _unsized(array: Array) -> Array:
    if not (isinstance(array, np.ndarray) and array.dtype.names == _SIZED):
        return array
    if array.dtype[0].kind != "S" or (array["size"] > array.dtype[0].itemsize).any():
        raise ValueError("its sizes do not fit its bytes")
    whole = [data.ljust(int(size), b"\0") for data, size in array.reshape(-1).tolist()]
    return np.array(whole, STRING).reshape(array.shape)
