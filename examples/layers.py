"""Writes a transformer's layers as ONNX nodes, from pretrained weights and without PyTorch."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def download(repository: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Its weights and its configuration."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    return load_file(hf_hub_download(repository, "model.safetensors")), config


class Layers:
    """A graph under construction. Each method returns the name of its result."""

    def __init__(self, weights: Mapping[str, np.ndarray], heads: int, epsilon: float) -> None:
        self.weights, self._heads, self._epsilon = dict(weights), heads, epsilon
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, *inputs: str | np.ndarray, name: str = "", **attributes: Any) -> str:
        name = name or f"{op}{len(self.nodes)}"
        names = [each if isinstance(each, str) else f"{name}.{i}" for i, each in enumerate(inputs)]
        self.weights |= {n: a for n, a in zip(names, inputs, strict=True) if not isinstance(a, str)}
        self.nodes.append(helper.make_node(op, names, [name], name=name, **attributes))
        return name

    def linear(self, x: str, layer: str, name: str = "") -> str:
        product = self.add("MatMul", x, self.weights[f"{layer}.weight"].T)
        return self.add("Add", product, f"{layer}.bias", name=name)

    def norm(self, x: str, layer: str, residual: str = "") -> str:
        x, scale, bias = self.add("Add", x, residual) if residual else x, ".weight", ".bias"
        return self.add("LayerNormalization", x, layer + scale, layer + bias, epsilon=self._epsilon)

    def attention(self, query: str, key: str, value: str, width: int, bias: str = "") -> str:
        def by_head(x: str, *order: int) -> str:
            split = self.add("Reshape", x, np.array([0, 0, self._heads, width // self._heads]))
            return self.add("Transpose", split, perm=order)

        scores = self.add("MatMul", by_head(query, 0, 2, 1, 3), by_head(key, 0, 2, 3, 1))
        scores = self.add("Mul", scores, np.array((self._heads / width) ** 0.5, np.float32))
        shares = self.add("Softmax", self.add("Add", scores, bias) if bias else scores)
        mixed = self.add("MatMul", shares, by_head(value, 0, 2, 1, 3))
        joined = self.add("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.add("Reshape", joined, np.array([0, 0, width]))

    def model(self, signature: str) -> onnx.ModelProto:
        """`signature` is its inputs and outputs in ONNX's text format."""
        head = '<ir_version: 9, opset_import: ["": 20]> model'
        model = onnx.parser.parse_model(f"{head} {signature} {{}}")
        used = {name for node in self.nodes for name in node.input}
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name)
            for name, array in self.weights.items()
            if name in used
        )
        return model
