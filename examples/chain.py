"""Sorts sentences by topic, with two models in a chain: MiniLM, and one that picks the nearest."""

from pathlib import Path

import numpy as np
import onnx

from stageline.pipeline import Pipeline

HERE = Path(__file__).parent
TOPICS = ["weather", "cooking", "computers", "travel"]
SENTENCES = [
    "Showers are forecast for Saturday.",
    "Try a mushroom risotto for dinner.",
    "My laptop will not turn on.",
    "We fly to Lisbon for our holiday.",
]

SCORER = """<ir_version: 9, opset_import: ["": 17]>
topics (float[N, 384] embedding) => (int64[N] topic) {
    scores = Gemm<transB = 1>(embedding, topics)
    topic = ArgMax<axis = 1, keepdims = 0>(scores)
}"""

scorer = onnx.parser.parse_model(SCORER)
blank = np.zeros((len(TOPICS), 384), np.float32)
scorer.graph.initializer.append(onnx.numpy_helper.from_array(blank, "topics"))
onnx.save(scorer, HERE / "topics.onnx")

with Pipeline.from_config(HERE / "chain.yaml") as pipeline:
    # The second model's weights are what the first makes of the topics' names.
    pipeline.load_params({"topics": pipeline.infer({"text": TOPICS})["embedding"]})
    topics = pipeline.infer({"text": SENTENCES})["topic"]
    for topic, sentence in zip(topics, SENTENCES, strict=True):
        print(f"{TOPICS[topic]:10} {sentence}")
