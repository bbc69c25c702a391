"""Builds the cross-encoder ms-marco-MiniLM-L6-v2, which scores a query and a passage together."""

import numpy as np
import onnx
from layers import Layers, download

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"
INPUTS = "input_ids", "attention_mask", "token_type_ids"


def build() -> onnx.ModelProto:
    weights, config = download(REPOSITORY)
    graph = Layers(weights, config["num_attention_heads"], config["layer_norm_eps"])
    add, linear, table = graph.add, graph.linear, "bert.embeddings.{}_embeddings.weight".format

    length = add("Shape", "input_ids", start=1)
    x = add(
        "Add",
        add("Gather", table("word"), "input_ids"),
        add("Gather", table("token_type"), "token_type_ids"),
    )
    positions = add("Slice", table("position"), np.array([0]), length)
    x = graph.norm(x, "bert.embeddings.LayerNorm", positions)
    mask = add(
        "Unsqueeze", add("Cast", "attention_mask", to=onnx.TensorProto.BOOL), np.array([1, 2])
    )
    bias = add("Where", mask, np.array(0, np.float32), np.array(-1e9, np.float32))

    for layer in (f"bert.encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        parts = (linear(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
        mixed = graph.attention(*parts, config["hidden_size"], bias)
        mixed = linear(mixed, f"{layer}.attention.output.dense")
        x = graph.norm(mixed, f"{layer}.attention.output.LayerNorm", x)
        wide = add("Gelu", linear(x, f"{layer}.intermediate.dense"))
        x = graph.norm(linear(wide, f"{layer}.output.dense"), f"{layer}.output.LayerNorm", x)

    first = add("Gather", x, np.array(0), axis=1)
    linear(add("Tanh", linear(first, "bert.pooler.dense")), "classifier", "logits")
    inputs = ", ".join(f"int64[pairs, tokens] {name}" for name in INPUTS)
    return graph.model(f"({inputs}) => (float[pairs, 1] logits)")
