"""Builds SmolLM2-135M-Instruct as an ONNX file, from its makers' weights, without PyTorch.

python examples/smollm.py examples/smollm2-135m           # weights in 4 bits
python examples/smollm.py examples/smollm2-135m --fp32

The graph has the operators that onnxruntime-genai's builder would choose, so that library can run
the folder too.
"""

import argparse
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32  # weights that share one scale
MICROSOFT = "com.microsoft"

Config = Mapping[str, Any]  # a Llama's config.json


class Graph:
    """Nodes and weights, as they are added. A node is named after its first output."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}

    def add(self, op: str, inputs: list[Any], name: str, *more: str, **attributes: Any) -> str:
        """An input is a tensor's name, or else the value of a new weight."""
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        for key, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                self.weights[key] = np.asarray(x)
        self.nodes.append(helper.make_node(op, names, [name, *more], name=name, **attributes))
        return name

    def initializers(self, data: Path | None = None) -> list[TensorProto]:
        """With `data`, the matrices are written to that file, since a model holds only 2 GB."""
        return [
            _append(data, name, array)
            if data and array.ndim > 1
            else numpy_helper.from_array(array, name)
            for name, array in self.weights.items()
        ]


def _append(data: Path, name: str, array: np.ndarray) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location="EXTERNAL")
    with data.open("ab") as file:
        where = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
        file.write(np.ascontiguousarray(array))
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def quantize(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes of 4 bits, two in a byte, and a scale for each block: weight = (code - 8) * scale."""
    blocks = weight.reshape(len(weight), -1, BLOCK)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = np.where(largest == 0, 1, largest / -8)
    codes = (np.rint(blocks / scales).clip(max=7) + 8).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


def head_size(config: Config) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def frequencies(config: Config) -> np.ndarray:
    """The angle by which one position turns each pair of a head's numbers."""
    return float(config["rope_theta"]) ** -np.linspace(0, 1, head_size(config) // 2, endpoint=False)


def signature(config: Config, dtype: np.dtype, size: int | str) -> tuple[list[Any], list[Any]]:
    """A decoder's inputs and outputs, given the size of a head or a name for it."""
    info, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(dtype)
    batch, new, total = "batch_size", "sequence_length", "total_sequence_length"
    inputs = [
        info("input_ids", TensorProto.INT64, [batch, new]),
        info("attention_mask", TensorProto.INT64, [batch, total]),
    ]
    outputs = [info("logits", kind, [batch, new, config["vocab_size"]])]
    heads = config["num_key_value_heads"]
    for layer in range(config["num_hidden_layers"]):
        for name in f"{layer}.key", f"{layer}.value":
            inputs.append(
                info(f"past_key_values.{name}", kind, [batch, heads, f"past_{new}", size])
            )
            outputs.append(info(f"present.{name}", kind, [batch, heads, total, size]))
    return inputs, outputs


def build(
    weights: Mapping[str, np.ndarray], config: Config, *, int4: bool, data: Path | None = None
) -> onnx.ModelProto:
    """A Llama whose head is its embedding table. Layers end in `layers.0` and so on."""
    graph = Graph()
    add, table = graph.add, weights["embed_tokens.weight"]
    epsilon = config["rms_norm_eps"]

    def linear(x: str, name: str, *parts: str) -> str:
        weight = np.concatenate([weights[f"{part}.weight"] for part in parts or [name]])
        if not int4:
            return add("MatMul", [x, weight.T], name)
        # Accuracy level 4 lets the kernel multiply in 8-bit integers.
        form = {"N": len(weight), "K": weight.shape[1], "block_size": BLOCK, "accuracy_level": 4}
        return add("MatMulNBits", [x, *quantize(weight)], name, domain=MICROSOFT, bits=4, **form)

    def embed() -> str:
        """Reads the head's weights, `logits.1` and `logits.2`, so the file has them only once."""
        if not int4:
            return add("Gather", [add("Transpose", ["logits.1"], "table"), "input_ids"], "embedded")
        inputs = [add("Reshape", ["logits.1", [len(table), -1]], "table"), "input_ids", "logits.2"]
        form = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        return add("GatherBlockQuantized", inputs, "embedded", domain=MICROSOFT, **form)

    def add_and_norm(residual: str, x: str, name: str) -> tuple[str, str]:
        inputs, outputs = [residual, x, weights[f"{name}.weight"]], (name, "", "", f"{name}.sum")
        add("SkipSimplifiedLayerNormalization", inputs, *outputs, domain=MICROSOFT, epsilon=epsilon)
        return f"{name}.sum", name

    def attention(x: str, layer: int) -> str:
        name, cache = f"layers.{layer}.self_attn", [f"{layer}.key", f"{layer}.value"]
        qkv = linear(x, f"{name}.qkv_proj", *(f"{name}.{part}_proj" for part in "qkv"))
        pasts = [f"past_key_values.{part}" for part in cache]
        x = add(
            "GroupQueryAttention",
            [qkv, "", "", *pasts, "seqlens_k", "total_length", "cos_cache", "sin_cache"],
            name,
            *(f"present.{part}" for part in cache),
            domain=MICROSOFT,
            num_heads=config["num_attention_heads"],
            kv_num_heads=config["num_key_value_heads"],
            do_rotary=1,
        )
        return linear(x, f"{name}.o_proj")

    def feed_forward(x: str, layer: int) -> str:
        name = f"layers.{layer}.mlp"
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        gate = add("Mul", [gate, add("Sigmoid", [gate], f"{name}.sigmoid")], f"{name}.silu")
        return linear(add("Mul", [gate, up], name), f"layers.{layer}", f"{name}.down_proj")

    angles = np.outer(np.arange(config["max_position_embeddings"]), frequencies(config))
    graph.weights["cos_cache"] = np.cos(angles).astype(table.dtype)
    graph.weights["sin_cache"] = np.sin(angles).astype(table.dtype)

    # Attention reads two things from the mask: where each row's last token is, and the width.
    ones = add("ReduceSum", ["attention_mask", [1]], "mask.ones", keepdims=0)
    add("Cast", [add("Sub", [ones, [1]], "mask.last")], "seqlens_k", to=TensorProto.INT32)
    width = add("Gather", [add("Shape", ["attention_mask"], "mask.shape"), 1], "mask.width")
    add("Cast", [width], "total_length", to=TensorProto.INT32)

    layers = config["num_hidden_layers"]
    first, *later = [f"layers.{layer}.input_layernorm" for layer in range(layers)] + ["norm"]
    residual = embed()
    inputs = [residual, weights[f"{first}.weight"]]
    x = add("SimplifiedLayerNormalization", inputs, first, epsilon=epsilon)
    for layer, next_norm in enumerate(later):
        norm = f"layers.{layer}.post_attention_layernorm"
        residual, x = add_and_norm(residual, attention(x, layer), norm)
        residual, x = add_and_norm(residual, feed_forward(x, layer), next_norm)
    linear(x, "logits", "embed_tokens")

    ends = signature(config, table.dtype, "kv_cache_dim")
    proto = helper.make_graph(graph.nodes, "llama", *ends, graph.initializers(data))
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(proto, ir_version=10, opset_imports=opsets)


def genai_config(config: Config) -> dict[str, Any]:
    """What onnxruntime-genai needs to know, beside the default names of tensors."""
    sizes = "hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"
    tokens = "bos_token_id", "eos_token_id", "pad_token_id", "vocab_size"
    decoder = {"filename": "model.onnx", "head_size": head_size(config)}
    model = {
        "type": "llama",
        "context_length": config["max_position_embeddings"],
        "decoder": decoder | {key: config[key] for key in sizes},
    }
    return {
        "model": model | {key: config[key] for key in tokens},
        "search": {"past_present_share_buffer": True},
    }


def download(name: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def pretrained() -> dict[str, np.ndarray]:
    from safetensors import deserialize

    weights = {}
    for name, tensor in deserialize(download("model.safetensors").read_bytes()):
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.left_shift(np.frombuffer(tensor["data"], np.uint16), 16, dtype=np.uint32)
        weights[name.removeprefix("model.")] = bits.view(np.float32).reshape(tensor["shape"])
    return weights


def write(folder: Path, *, int4: bool = True) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(download(name), folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "genai_config.json").write_text(json.dumps(genai_config(config), indent=2))
    # The model gets its name last, so that an interrupted build is not taken for a finished one.
    onnx.save(build(pretrained(), config, int4=int4), folder / "partial.onnx")
    return (folder / "partial.onnx").replace(folder / "model.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build SmolLM2-135M-Instruct as an ONNX file.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fp32", action="store_true", help="do not round the weights to 4 bits")
    arguments = parser.parse_args()
    print(f"Fetching {REPOSITORY} (270 MB, once) and building its graph...", flush=True)
    model = write(arguments.folder, int4=not arguments.fp32)
    print(f"Wrote {model} ({model.stat().st_size / 1e6:.0f} MB).")
