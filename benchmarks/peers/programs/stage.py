"""One stage as every peer runs it: ONNX Runtime with one thread. Imported in the peers' venvs."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


class Stage:
    """`spec` has its file's path, its cores, and the shapes of its inputs and outputs by name."""

    def __init__(self, spec: dict) -> None:
        os.sched_setaffinity(0, spec["cores"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(spec["path"], options)
        self.inputs, self.outputs = spec["inputs"], list(spec["outputs"])

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(self.outputs, dict(zip(self.inputs, arrays, strict=True)))
