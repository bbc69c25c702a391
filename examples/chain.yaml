# Two models in a chain, with Python stages before and between them. chain.py writes topics.onnx.
name: topics
sample:
  text: ["Will it rain this weekend?", "What should I cook?"]
stages:
  - {name: tokenize, python: steps.py:tokenize}
  - {name: encode, model: "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"}
  - {name: pool, python: steps.py:pool}
  - {name: score, model: topics.onnx}
outputs: {topic: score.topic, embedding: pool.embedding}
