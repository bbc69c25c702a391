# Text in, embeddings out.
name: minilm
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
sample:
  text: ["How do I reset my password?", "Showers are forecast for Saturday and Sunday."]
stages:
  - {name: tokenize, python: steps.py:tokenize}
  - {name: front, device: cpu}                  # no `until`, so the cut is measured
  - {name: back, device: [cuda, opencl, cpu]}   # the first of these that is present
  - {name: pool, python: steps.py:pool}
