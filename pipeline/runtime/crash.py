"""What to tell the sender of a request that keeps killing a worker."""

import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path

from stageline.common.arrays import Array
from stageline.pipeline.core.arrayfile import write_arrays
from stageline.pipeline.core.plan import TensorSpec

MAX_FILES = 100


def explain_crash(cause: str, inputs: Mapping[str, Array], folder: Path | None) -> str:
    """With a `folder`, the inputs are saved there."""
    verdict = f"{cause}, for the second time on this request. To reproduce it,"
    hint = "or set `crash_dir` to have that done"
    if folder:
        try:
            file = shlex.quote(str(_save(inputs, folder)))
            return f"{verdict} run `stageline run CONFIG {file} -o out`"
        except OSError as error:
            hint = f"which failed in `crash_dir`: {error.strerror or error}"
    specs = ", ".join(f"{name} {TensorSpec(name, a.dtype, a.shape)}" for name, a in inputs.items())
    return (
        f"{verdict} run `stageline run CONFIG FILE.npz -o out` after saving its inputs "
        f"({specs}) with numpy.savez, {hint}"
    )


def _save(inputs: Mapping[str, Array], folder: Path) -> Path:
    """Each file gets a folder that only our user can open, since it holds a client's data."""
    folder.mkdir(parents=True, exist_ok=True)
    if len(list(folder.glob("crash-*"))) >= MAX_FILES:
        raise OSError(f"it holds {MAX_FILES} already")
    path = Path(tempfile.mkdtemp(prefix="crash-", dir=folder), "inputs.npz")
    write_arrays(path, inputs)
    return path
