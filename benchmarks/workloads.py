"""The models that the benchmarks run, each with one request."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import examples.resnet
import examples.smollm
from stageline.pipeline.core.hub import fetch

Request = dict[str, np.ndarray]

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SHAPES = {"small": (3, 3), "large": (1, 3, 224, 224)}  # for chains


class Workload(NamedTuple):
    name: str
    path: Path
    request: Request


def resnet(depth: int, folder: Path) -> Workload:
    path = folder / f"resnet{depth}.onnx"
    onnx.save(examples.resnet.build(examples.resnet.pretrained(depth)), path)
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return Workload(f"ResNet-{depth}", path, {"data": image})


def minilm(tokens: int) -> Workload:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    request = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return Workload("MiniLM", fetch(MINILM), request)


def smollm() -> Path:
    """SmolLM2-135M in 4 bits, where `make chat` keeps it."""
    path = Path(examples.smollm.__file__).with_name("smollm2-135m") / "model.onnx"
    if not path.exists():
        examples.smollm.write(path.parent)
    return path


def mlp(layers: int, width: int, folder: Path) -> Workload:
    """Its weights are inside the file, as most exporters leave them."""
    random = np.random.default_rng(0)
    body = " ".join(f"h{i} = MatMul(x{i}, w{i}) x{i + 1} = Relu(h{i})" for i in range(layers))
    model = parse(f"(float[N,{width}] x0) => (float[N,{width}] x{layers}) {{ {body} }}")
    for i in range(layers):
        weight = random.standard_normal((width, width), np.float32) * np.float32(2 / width) ** 0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    onnx.save(model, path := folder / "mlp.onnx")
    request = {"x0": random.standard_normal((1, width), np.float32)}
    return Workload(f"MLP, {layers} x {width}", path, request)


def chain(shape: tuple[int, ...], folder: Path, stages: int = 4) -> Workload:
    """Each node adds 1, and is meant as a stage: stage i ends in x{i + 1}."""
    sizes = ",".join(map(str, shape))
    body = " ".join(f"x{i + 1} = Add(x{i}, one)" for i in range(stages))
    head = f"(float[{sizes}] x0) => (float[{sizes}] x{stages}) <float one = {{1}}>"
    onnx.save(parse(f"{head} {{ {body} }}"), path := folder / f"chain{stages}-{sizes}.onnx")
    x = np.random.default_rng(0).integers(100, size=shape).astype(np.float32)
    return Workload("3x3" if shape == (3, 3) else f"{x.nbytes // 1000:,} KB", path, {"x0": x})


def chain_config(workload: Workload, stages: int = 4) -> dict:
    ends = [{"until": f"x{i + 1}"} for i in range(stages - 1)]
    return {"model": workload.path, "stages": [*ends, {}]}


def parse(graph: str, opset: int = 17) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> model {graph}')
