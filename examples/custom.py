"""Runs a model that has the operator of swish.py, on a GPU if there is one."""

from pathlib import Path

import numpy as np
import onnx

from stageline.pipeline import Pipeline

HERE = Path(__file__).parent
MODEL = """<ir_version: 9, opset_import: ["": 17, "com.example": 1]>
swish (float[N] x) => (float[N] y) { y = com.example.Swish<beta = 2.0>(x) }"""

onnx.save(onnx.parser.parse_model(MODEL), HERE / "swish.onnx")
config = {
    "model": HERE / "swish.onnx",
    "ops": [HERE / "swish.py"],
    "stages": [{"device": ["cuda", "opencl", "cpu"]}],
}
with Pipeline.from_config(config) as pipeline:
    (stage,) = pipeline.describe()["stages"]
    y = pipeline.infer({"x": np.linspace(-2, 2, 5)})["y"]
    print(f"On {stage['device']}:", *(f"{each:.3f}" for each in y))
