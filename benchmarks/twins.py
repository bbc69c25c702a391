"""ResNet-50 and an encoder of BERT-base's size, with random weights, in ONNX and in PyTorch.

The PyTorch versions are what a careful user would write: batch norms folded, channels last, and
fused attention.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
import torch
from torch.nn import functional

import examples.resnet
from benchmarks.workloads import parse

Forward = Callable[[torch.Tensor], torch.Tensor]
T = TypeVar("T")

_BLOCKS = 3, 4, 6, 3
_LAYERS, _HEADS, _WIDTH, _TOKENS, _WORDS = 12, 12, 768, 128, 30522

random = np.random.default_rng(0)


class Twins(NamedTuple):
    name: str
    model: onnx.ModelProto
    forward: Callable[[str, torch.dtype], Forward]  # given the device and the type
    request: Callable[[int], np.ndarray]  # given the batch size


def capture(run: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    """A graph of `run`, and the result that each replay writes again."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, run()


def _normal(*shape: int, gain: float = 1.0) -> np.ndarray:
    return random.standard_normal(shape, np.float32) * np.float32(gain / np.prod(shape[1:]) ** 0.5)


def resnet50() -> Twins:
    shapes, channels = {"conv1": (64, 3, 7, 7)}, 64
    for layer, blocks in enumerate(_BLOCKS):
        for block in range(blocks):
            name, width = f"layer{layer + 1}.{block}", 64 << layer
            shapes[f"{name}.conv1"] = width, channels, 1, 1
            shapes[f"{name}.conv2"] = width, width, 3, 3
            shapes[f"{name}.conv3"] = 4 * width, width, 1, 1
            if not block:
                shapes[f"{name}.downsample.0"] = 4 * width, channels, 1, 1
            channels = 4 * width
    weights = {"fc.weight": _normal(1000, channels), "fc.bias": _normal(1000)}
    biases = {name: _normal(shape[0], gain=0.1) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        norm, ones = (
            name.replace("conv", "bn").replace("sample.0", "sample.1"),
            biases[name] * 0 + 1,
        )
        weights |= {f"{name}.weight": _normal(*shape), f"{norm}.bias": biases[name]}
        weights |= {f"{norm}.weight": ones, f"{norm}.running_mean": 0 * ones}
        weights[f"{norm}.running_var"] = ones - 1e-5  # so the norm only adds its bias

    def forward(device: str, dtype: torch.dtype) -> Forward:
        def held(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array).to(device, dtype)
            return (
                tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor
            )

        own = {name: (held(weights[f"{name}.weight"]), held(biases[name])) for name in shapes}
        head = held(weights["fc.weight"]), held(weights["fc.bias"])

        def conv(x: torch.Tensor, name: str, stride: int = 1) -> torch.Tensor:
            return functional.conv2d(x, *own[name], stride, shapes[name][-1] // 2)

        def run(x: torch.Tensor) -> torch.Tensor:
            x = x.to(dtype, memory_format=torch.channels_last)
            x = functional.max_pool2d(conv(x, "conv1", 2).relu_(), 3, 2, 1)
            for layer, blocks in enumerate(_BLOCKS):
                for block in range(blocks):
                    name, stride = f"layer{layer + 1}.{block}", 2 if layer and not block else 1
                    y = conv(conv(x, f"{name}.conv1").relu_(), f"{name}.conv2", stride).relu_()
                    x = x if block else conv(x, f"{name}.downsample.0", stride)
                    x = conv(y, f"{name}.conv3").add_(x).relu_()
            return functional.linear(x.mean((2, 3)), *head).float()

        return run

    def request(batch: int) -> np.ndarray:
        return random.standard_normal((batch, 3, 224, 224), np.float32)

    return Twins("ResNet-50", examples.resnet.build(weights), forward, request)


def encoder() -> Twins:
    weights = {"words": _normal(_WORDS, _WIDTH), "places": _normal(_TOKENS, _WIDTH)}
    lines = ["e = Gather(words, ids)  x0 = Add(e, places)"]

    def linear(name: str, x: str, inputs: int = _WIDTH, outputs: int = _WIDTH) -> None:
        weights[f"{name}_w"] = np.ascontiguousarray(_normal(outputs, inputs).T)
        weights[f"{name}_b"] = _normal(outputs, gain=0.1)
        lines.append(f"{name}_p = MatMul({x}, {name}_w)  {name} = Add({name}_p, {name}_b)")

    def norm(name: str, x: str, y: str) -> None:
        weights.update({f"{name}_w": 1 + _normal(_WIDTH, gain=0.1), f"{name}_b": _normal(_WIDTH)})
        lines.append(f"{name}_s = Add({x}, {y})")
        lines.append(f"{name} = LayerNormalization({name}_s, {name}_w, {name}_b)")

    for i in range(_LAYERS):
        for part, order in ("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3"):
            linear(name := f"{part}{i}", f"x{i}")
            lines.append(f"{name}_r = Reshape({name}, heads)")
            lines.append(f"{name}_t = Transpose<perm=[{order}]>({name}_r)")
        lines.append(f"""s{i} = MatMul(q{i}_t, k{i}_t)  d{i} = Mul(s{i}, scale)
            p{i} = Softmax(d{i})  m{i} = MatMul(p{i}, v{i}_t)
            t{i} = Transpose<perm=[0,2,1,3]>(m{i})  c{i} = Reshape(t{i}, flat)""")
        linear(f"o{i}", f"c{i}")
        norm(f"n{i}", f"o{i}", f"x{i}")
        linear(f"up{i}", f"n{i}", outputs=4 * _WIDTH)
        lines.append(f"g{i} = Gelu(up{i})")
        linear(f"down{i}", f"g{i}", inputs=4 * _WIDTH)
        norm(f"x{i + 1}", f"down{i}", f"n{i}")

    ends = f"(int64[N,{_TOKENS}] ids) => (float[N,{_TOKENS},{_WIDTH}] x{_LAYERS})"
    model = parse(f"{ends} {{ {' '.join(lines)} }}", opset=20)
    fixed = {"heads": [0, 0, _HEADS, -1], "flat": [0, 0, -1]}
    for name, array in (weights | fixed | {"scale": np.float32(_HEADS / _WIDTH) ** 0.5}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))

    def forward(device: str, dtype: torch.dtype) -> Forward:
        own = {name: torch.from_numpy(array).to(device, dtype) for name, array in weights.items()}

        def linear(name: str, x: torch.Tensor) -> torch.Tensor:
            return functional.linear(x, own[f"{name}_w"].T, own[f"{name}_b"])

        def norm(name: str, x: torch.Tensor) -> torch.Tensor:
            return functional.layer_norm(x, [_WIDTH], own[f"{name}_w"], own[f"{name}_b"])

        def run(ids: torch.Tensor) -> torch.Tensor:
            x = functional.embedding(ids, own["words"]) + own["places"]
            for i in range(_LAYERS):
                parts = (linear(f"{part}{i}", x).unflatten(2, (_HEADS, -1)) for part in "qkv")
                mixed = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in parts))
                x = norm(f"n{i}", linear(f"o{i}", mixed.transpose(1, 2).flatten(2)) + x)
                x = norm(f"x{i + 1}", linear(f"down{i}", functional.gelu(linear(f"up{i}", x))) + x)
            return x.float()

        return run

    return Twins(
        "Encoder", model, forward, lambda batch: random.integers(0, _WORDS, (batch, _TOKENS))
    )
