"""The one place that imports ONNX Runtime, with its telemetry off."""

import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library starts

import onnxruntime as onnxruntime  # other modules take it from here

OrtSession = Any

VERSION: str = onnxruntime.__version__

stage_libraries: Sequence[str] = ()  # in a process that has loaded a stage: those of its operators

_PROFILE_RUNS, _PROFILE_SECONDS = 9, 0.5
_MAX_MESSAGE = 4000
_FATAL_ONLY = 4  # failures reach us as exceptions, and need not be printed as well


def open_session(
    model: str | bytes,
    *,
    threads: int = 1,
    optimize: bool = True,
    entries: Mapping[str, str] | None = None,
    libraries: Iterable[str] = (),
    attach: Callable[[Any], Sequence[object] | None] = lambda _: ["CPUExecutionProvider"],
    **settings: object,
) -> OrtSession:
    """A plain session. One that serves requests is opened with `open_guarded` instead.

    `entries` go into its configuration, and `settings` are attributes of its `SessionOptions`.
    `attach` returns its providers, or adds a plug-in to those options.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads  # giving a count also stops it from pinning threads
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in settings.items():
        setattr(options, name, value)
    # Threads spin between the kernels of one run, and sleep as soon as it ends.
    for key, entry in {"session.force_spinning_stop": "1", **(entries or {})}.items():
        options.add_session_config_entry(key, entry)
    for library in {*libraries, *stage_libraries}:
        options.register_custom_ops_library(library)
    # With its fallback on, a failure is printed to stdout and tried again.
    return onnxruntime.InferenceSession(
        model, options, providers=attach(options), enable_fallback=False
    )


def refusal(error: Exception) -> str | None:
    """What is wrong with the inputs, if it was a guard that failed."""
    found = re.search(r"Name:'@guard\d+<<(.*?)>>'", str(error))
    return found[1] if found else None


def shrinking() -> Any:
    """Options for a run after which the session gives back the memory that it is not using."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


class KernelTime(NamedTuple):
    """What ONNX Runtime's profiler says of one kernel."""

    name: str
    seconds: float
    output_bytes: int


def profile_kernels(
    path: str, feeds: Mapping[str, Any], *, threads: int = 1, optimize: bool = True
) -> list[KernelTime]:
    """The main graph's kernels in running order, each with its median time.

    Unoptimized, the times mean little, so there is one run: enough for the sizes.
    """
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(
            path,
            threads=threads,
            optimize=optimize,
            enable_profiling=True,
            profile_file_prefix=f"{folder}/run",
        )
        deadline = time.monotonic() + _PROFILE_SECONDS
        for done in range(_PROFILE_RUNS if optimize else 1):
            if done >= 3 and time.monotonic() > deadline:
                break
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())

    runs: list[list[dict[str, Any]]] = [[]]
    for event in events:  # they are listed as they ended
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
        KernelTime(e["name"], statistics.median(times[e["name"]]), int(e["args"]["output_size"]))
        for e in runs[0]
    ]


def explain(error: Exception) -> str:
    """An error's message on one line, without ONNX Runtime's status codes and C++ locations."""
    if problem := refusal(error):
        return problem
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |(?<!\S)\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?"
    return " ".join(re.sub(noise, "", str(error)[:_MAX_MESSAGE]).split()) or type(error).__name__
