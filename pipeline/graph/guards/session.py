"""Opens the sessions that serve requests. It imports ONNX only for a new model with hazards."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageline.pipeline.core.ort import OrtSession, onnxruntime, open_session
from stageline.pipeline.graph.guards.hazards import FUSES_INTO_HAZARD, RULES

_MAX_REMEMBERED = 32 << 20  # a stage's file is far smaller, as its weights lie beside it
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
IN_ORDER = onnxruntime.ExecutionOrder.PRIORITY_BASED  # equal priorities run as they are listed
_SAVING = {
    "session.optimized_model_external_initializers_file_name": "optimized.data",
    "session.disable_prepacking": "1",  # the session never runs
}


def open_guarded(
    model: str | bytes, *, threads: int = 1, optimize: bool = True, **settings: Any
) -> OrtSession:
    """A session that fails where it would leave a tensor partly unwritten.

    A check reads tensors that a fusion may want to remove. So the checks go into the graph that
    ONNX Runtime has already optimized, whose kernels and results stay as they are.
    """
    guarded = _with_guards(model)
    if optimize and (guarded or FUSES_INTO_HAZARD.encode() in _read(model)):
        # ONNX Runtime cannot read back every graph that it writes. Then the original is guarded.
        with suppress(Exception), tempfile.TemporaryDirectory() as folder:
            _save_optimized(model, path := f"{folder}/optimized.onnx", threads)
            if optimized := _with_guards(path):
                return _open_in_order(optimized, path, threads=threads, optimize=False, **settings)
            guarded = None  # what needed them has been optimized away
    if guarded:
        return _open_in_order(guarded, model, threads=threads, optimize=optimize, **settings)
    return open_session(model, threads=threads, optimize=optimize, **settings)


def _open_in_order(guarded: bytes, source: str | bytes, **settings: Any) -> OrtSession:
    entries = {}
    if isinstance(source, str):
        entries[WEIGHTS_FOLDER] = str(Path(source).absolute().parent)
    return open_session(guarded, entries=entries, execution_order=IN_ORDER, **settings)


def _save_optimized(model: str | bytes, path: str, threads: int) -> None:
    open_session(model, threads=threads, entries=_SAVING, optimized_model_filepath=path)


def _with_guards(model: str | bytes) -> bytes | None:
    data = _read(model)
    if not any(op_type.encode() in data for op_type in RULES):
        return None

    def guard() -> bytes | None:
        from stageline.pipeline.graph.guards.nodes import add_guards  # it brings ONNX in

        return add_guards(data)

    if isinstance(model, bytes) or len(data) > _MAX_REMEMBERED:
        return guard()
    from stageline.pipeline.core.memo import remember

    return remember(("guards", hashlib.sha256(data).hexdigest()), guard)


def _read(model: str | bytes) -> bytes:
    return Path(model).read_bytes() if isinstance(model, str) else model
