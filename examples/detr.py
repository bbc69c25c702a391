"""Builds the detector DETR, for square pictures of one size."""

import numpy as np
import onnx
import resnet
from layers import Layers, download

REPOSITORY = "facebook/detr-resnet-50"
SIZE, WIDTH = 416, 256
_BACKBONE = "model.backbone.conv_encoder.model."


def build() -> onnx.ModelProto:
    """It gives 100 guesses, each with class logits and a box's centre and size from 0 to 1."""
    weights, config = download(REPOSITORY)
    weights = {name.removeprefix(_BACKBONE): array for name, array in weights.items()}
    graph = Layers(weights, config["encoder_attention_heads"], epsilon=1e-5)
    add, linear = graph.add, graph.linear

    def attend(x: str, x_places: str, to: str, to_places: str, layer: str) -> str:
        query = linear(add("Add", x, x_places), f"{layer}.q_proj")
        key = linear(add("Add", to, to_places), f"{layer}.k_proj")
        mixed = graph.attention(query, key, linear(to, f"{layer}.v_proj"), WIDTH)
        return graph.norm(linear(mixed, f"{layer}.out_proj"), f"{layer}_layer_norm", x)

    def feed_forward(x: str, layer: str) -> str:
        y = linear(add("Relu", linear(x, f"{layer}.fc1")), f"{layer}.fc2")
        return graph.norm(y, f"{layer}.final_layer_norm", x)

    graph.nodes += resnet.build(weights).graph.node[:-3]  # without its pooling and classifier
    x = add("Conv", "layer4.2", "model.input_projection.weight", "model.input_projection.bias")
    x = add("Transpose", add("Reshape", x, np.array([0, WIDTH, -1])), perm=[0, 2, 1])
    graph.weights |= {"places": _places(SIZE // 32), "zeros": np.zeros((1, 100, WIDTH), np.float32)}
    for layer in (f"model.encoder.layers.{i}" for i in range(config["encoder_layers"])):
        x = feed_forward(attend(x, "places", x, "places", f"{layer}.self_attn"), layer)

    y, queries = "zeros", "model.query_position_embeddings.weight"
    for layer in (f"model.decoder.layers.{i}" for i in range(config["decoder_layers"])):
        y = attend(y, queries, y, queries, f"{layer}.self_attn")
        y = feed_forward(attend(y, queries, x, "places", f"{layer}.encoder_attn"), layer)
    y = graph.norm(y, "model.decoder.layernorm")

    linear(y, "class_labels_classifier", "classes")
    for i in range(2):
        y = add("Relu", linear(y, f"bbox_predictor.layers.{i}"))
    add("Sigmoid", linear(y, "bbox_predictor.layers.2"), name="guesses")
    outputs = "float[frames, 100, 92] classes, float[frames, 100, 4] guesses"
    return graph.model(f"(float[frames, 3, {SIZE}, {SIZE}] data) => ({outputs})")


def _places(cells: int) -> np.ndarray:
    """Sines and cosines of each cell's row, and then of its column."""
    steps = np.arange(WIDTH // 2)
    angles = np.outer(
        np.arange(1, cells + 1) * 2 * np.pi / cells, 1e4 ** (-(steps // 2) * 4 / WIDTH)
    )
    waves = np.where(steps % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
    return np.hstack([np.repeat(waves, cells, axis=0), np.tile(waves, (cells, 1))])
