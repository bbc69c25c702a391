"""The one place that imports ONNX Runtime, with its telemetry off."""

import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stageline.pipeline.core.hazards import FUSES_INTO_HAZARD, RULES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library starts

import onnxruntime

OrtSession = Any

VERSION: str = onnxruntime.__version__

_PROFILE_RUNS, _PROFILE_SECONDS = 9, 0.5
_MAX_MESSAGE = 4000
_FATAL_ONLY = 4  # failures reach us as exceptions, and need not be printed as well
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_WEIGHTS = "session.optimized_model_external_initializers_file_name"


def open_session(
    model: str | bytes, *, threads: int = 1, optimize: bool = True, profile: str | None = None
) -> OrtSession:
    """ONNX Runtime as it comes. A session that serves requests is opened with `open_guarded`."""
    options = _options(threads, optimize)
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = profile
    return _open(model, options)


def open_guarded(model: str | bytes, *, threads: int = 1, optimize: bool = True) -> OrtSession:
    """A session that fails where it would leave a tensor partly unwritten. See `hazards.py`.

    A check reads tensors that a fusion may want to remove. So the checks go into the graph that
    ONNX Runtime has already optimized, whose kernels and results stay as they are.
    """
    guarded = _with_guards(model)
    if optimize and (guarded or FUSES_INTO_HAZARD.encode() in _read(model)):
        # ONNX Runtime cannot read back every graph that it writes. Then the original is guarded.
        with suppress(Exception), tempfile.TemporaryDirectory() as folder:
            _save_optimized(model, path := f"{folder}/optimized.onnx", threads)
            if optimized := _with_guards(path):
                return _open_in_order(optimized, path, _options(threads, optimize=False))
            guarded = None  # what needed them has been optimized away
    if guarded:
        return _open_in_order(guarded, model, _options(threads, optimize))
    return open_session(model, threads=threads, optimize=optimize)


def refusal(error: Exception) -> str | None:
    """What is wrong with the inputs, if it was a guard that failed."""
    found = re.search(r"Name:'@guard\d+<<(.*?)>>'", str(error))
    return found[1] if found else None


def _options(threads: int, optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads  # giving a count also stops it from pinning threads
    # Threads spin between the kernels of one run, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _open(model: str | bytes, options: Any) -> OrtSession:
    # With its fallback on, a failure is printed to stdout and tried again.
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def _open_in_order(guarded: bytes, source: str | bytes, options: Any) -> OrtSession:
    """Among nodes of the same priority, this order is the one in which they are listed."""
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if isinstance(source, str):
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(Path(source).absolute().parent))
    return _open(guarded, options)


def _save_optimized(model: str | bytes, path: str, threads: int) -> None:
    options = _options(threads, optimize=True)
    options.optimized_model_filepath = path
    options.add_session_config_entry(_SAVED_WEIGHTS, "optimized.data")
    options.add_session_config_entry("session.disable_prepacking", "1")  # it never runs
    _open(model, options)


def _with_guards(model: str | bytes) -> bytes | None:
    data = _read(model)
    if not any(op_type.encode() in data for op_type in RULES):
        return None
    from stageline.pipeline.core.guards import add_guards  # it brings ONNX in

    return add_guards(data)


def _read(model: str | bytes) -> bytes:
    return Path(model).read_bytes() if isinstance(model, str) else model


def shrinking() -> Any:
    """Options for a run after which the session gives back the memory that it is not using."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


class Kernel(NamedTuple):
    name: str
    seconds: float
    output_bytes: int


def profile_kernels(
    path: str, feeds: Mapping[str, Any], *, threads: int = 1, optimize: bool = True
) -> list[Kernel]:
    """The main graph's kernels in running order, each with its median time.

    Unoptimized, the times mean little, so there is one run: enough for the sizes.
    """
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(path, threads=threads, optimize=optimize, profile=f"{folder}/run")
        deadline = time.monotonic() + _PROFILE_SECONDS
        for done in range(_PROFILE_RUNS if optimize else 1):
            if done >= 3 and time.monotonic() > deadline:
                break
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())

    runs: list[list[dict[str, Any]]] = [[]]
    for event in events:  # in the order in which they ended
        if event["name"] == "model_run":
            runs.append([])
        elif event["name"].endswith("_kernel_time"):
            while runs[-1] and runs[-1][-1]["ts"] > event["ts"]:
                runs[-1].pop()  # it ran in this one's body, and is part of its time
            runs[-1].append(event)
    times: dict[str, list[float]] = {}
    for event in (event for run in runs for event in run):
        times.setdefault(event["name"], []).append(event["dur"] / 1e6)
    return [
        Kernel(e["name"], statistics.median(times[e["name"]]), int(e["args"]["output_size"]))
        for e in runs[0]
    ]


def explain(error: Exception) -> str:
    """An error's message on one line, without ONNX Runtime's status codes and C++ locations."""
    if problem := refusal(error):
        return problem
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |(?<!\S)\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?"
    return " ".join(re.sub(noise, "", str(error)[:_MAX_MESSAGE]).split()) or type(error).__name__
