"""From a kill to the next answer, against a plain script that loads the same model and runs it."""

import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.rounds import interleave
from benchmarks.workloads import Workload
from stageline.pipeline import Pipeline
from tests.support.observe import pids

_PLAIN = """
import os, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
onnxruntime.InferenceSession(sys.argv[1], options).run(None, dict(numpy.load(sys.argv[2])))
os._exit(0)
"""


def restart(folder: Path, workload: Workload, rounds: int) -> dict[str, object]:
    np.savez(sample := folder / "sample.npz", **workload.request)
    command = [sys.executable, "-c", _PLAIN, workload.path, sample]

    def plain() -> float:
        began = time.monotonic()
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        return time.monotonic() - began

    def killed() -> float:
        began = time.monotonic()
        os.kill(*pids(pipeline), signal.SIGKILL)
        np.testing.assert_array_equal(pipeline.infer(workload.request)[0], expected)
        return time.monotonic() - began

    with Pipeline.from_config({"model": workload.path, "sample": sample}) as pipeline:
        expected = pipeline.infer(workload.request)[0]
        times = interleave({"killed": killed, "plain": plain}, rounds)
    extra = np.subtract(times["killed"], times["plain"])
    return {
        "From the kill to an answer": f"{statistics.median(times['killed']):.2f} s",
        "Plain ONNX Runtime's start": f"{statistics.median(times['plain']):.2f} s",
        "More than that": f"{np.median(extra):.2f} s ({extra.min():.2f} to {extra.max():.2f})",
    }
