"""Requests and results as NumPy's `.npy` and `.npz` files."""

import errno
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from stageline.common.arrays import STRING, Array
from stageline.common.errors import InputError
from stageline.pipeline.core.atomic import replacing


def read_arrays(path: Path, inputs: Sequence[str]) -> dict[str, Array]:
    """The arrays in a file, by name. One with no name is for a model that has one input."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers or str; "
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
        if array.dtype == STRING and any(text.endswith("\0") for text in array.flat):
            problem = f"{name!r} has a string that ends in NUL, which NumPy's files cannot hold"
            raise OSError(errno.EILSEQ, problem)
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == STRING else array)
