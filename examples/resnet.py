"""Builds ResNet-18 or ResNet-50 as an ONNX file, from timm's ImageNet weights, without PyTorch.

python examples/resnet.py 18 examples/resnet18.onnx
"""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def pretrained(depth: int) -> dict[str, np.ndarray]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))


def build(weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """The architecture follows from the weights' names. Blocks end in `layer1.0` and so on."""
    nodes = []

    def add(op: str, inputs: list[str], name: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def conv(x: str, name: str, norm: str, stride: int = 1) -> str:
        pads = [weights[f"{name}.weight"].shape[-1] // 2] * 4
        x = add("Conv", [x, f"{name}.weight"], name, strides=[stride] * 2, pads=pads)
        statistics = [f"{norm}.{key}" for key in ("weight", "bias", "running_mean", "running_var")]
        return add("BatchNormalization", [x, *statistics], norm)

    def block(x: str, name: str, stride: int) -> str:
        # A bottleneck block has three convolutions, and strides in the second.
        count, strided = (3, 2) if f"{name}.conv3.weight" in weights else (2, 1)
        y = x
        for i in range(1, count + 1):
            y = conv(y, f"{name}.conv{i}", f"{name}.bn{i}", stride if i == strided else 1)
            y = add("Relu", [y], f"{name}.relu{i}") if i < count else y
        if f"{name}.downsample.0.weight" in weights:
            x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return add("Relu", [add("Add", [y, x], f"{name}.sum")], name)

    x = add("Relu", [conv("data", "conv1", "bn1", stride=2)], "relu")
    x = add("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    blocks = {tuple(map(int, key[5:].split(".")[:2])) for key in weights if key.startswith("layer")}
    for layer, index in sorted(blocks):
        x = block(x, f"layer{layer}.{index}", stride=2 if layer > 1 and index == 0 else 1)
    x = add("Flatten", [add("GlobalAveragePool", [x], "pool")], "features")
    add("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)

    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build a pretrained ResNet as an ONNX file.")
    parser.add_argument("depth", type=int, choices=[18, 50])
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    onnx.save(build(pretrained(arguments.depth)), arguments.output)
