"""The one place that imports ONNX Runtime, with its telemetry off."""

import os
import re
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library starts

import onnxruntime

Session = Any

_FATAL_ONLY = 4  # failures reach us as exceptions, and need not be printed as well


def open_session(
    model: str | bytes, *, threads: int = 1, optimize: bool = True, profile: str | None = None
) -> Session:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads  # giving a count also stops it from pinning threads
    # Threads spin between the kernels of one run, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = profile
    # With its fallback on, a failure is printed to stdout and tried again.
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def explain(error: Exception) -> str:
    """An error's message on one line, without ONNX Runtime's status codes and C++ locations."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?"
    return " ".join(re.sub(noise, "", str(error)).split()) or type(error).__name__
